"""Logging, as text for people or as one JSON object a line."""

import logging
from datetime import UTC, datetime

import orjson

from ortserve.config.server import Settings


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        message = record.getMessage().encode(errors="replace").decode()  # a file's name need not be UTF-8
        line = {"time": datetime.fromtimestamp(record.created, UTC), "level": record.levelname.lower()}
        line |= {"message": message} | getattr(record, "fields", {})
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return orjson.dumps(line).decode()


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        first, line_end, rest = super().formatMessage(record).partition("\n")
        trace_id = getattr(record, "fields", {}).get("trace_id")
        return f"{first}{f' trace_id={trace_id}' if trace_id else ''}{line_end}{rest}"


def configure_logging(settings: Settings) -> None:
    handler = logging.StreamHandler()
    text = _TextFormatter("%(asctime)s %(levelname)-7s %(message)s", "%H:%M:%S")
    handler.setFormatter(_JsonFormatter() if settings.log_format == "json" else text)
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    level = logging.getLevelNamesMapping()[settings.log_level.upper()]
    handler.setLevel(level)
    logging.getLogger("ortserve").setLevel(min(level, logging.WARNING))  # /models shows warnings at any level
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # it quotes the malformed body
