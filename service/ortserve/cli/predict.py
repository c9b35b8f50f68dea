"""`ortserve predict`."""

import logging
import os
import signal
import sys
import time
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from ortserve.cli.process import prepare_to_run
from ortserve.config.server import Settings
from ortserve.errors import RequestError, quoted
from ortserve.file_scoring.output import Checkpoint
from ortserve.file_scoring.run import Options, Run
from ortserve.in_process import one_model, open_alone
from ortserve.tasks.common.values import Heard

log = logging.getLogger(__name__)

# Exit statuses. 1 is any other error, and 2 a wrong command line.
_SOME_ROWS_FAILED = 3
_INTERRUPTED = 130

_LOG_EVERY_S = 15
_CLOSE_S = 5
_RESUME = "to resume, run the same command again, without --overwrite"


def score_file(target: str, version: str | None, options: Options, settings: Settings) -> int:
    """Returns the exit status."""
    run = Run(options, settings)
    served = open_alone(one_model(target, version, settings))
    prepare_to_run()
    display = _Display(run.source.count)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # so that Ctrl-C saves a checkpoint
    try:
        with display.bar:
            done = run.score(served, display)
        print(_summary(done, display, run, options, bool(served.manifest.graph.decoder)), file=sys.stderr)
        status = _SOME_ROWS_FAILED if done.failed else 0
    except KeyboardInterrupt:
        print(f"Stopped; {_RESUME}.", file=sys.stderr)
        status = _INTERRUPTED
    except RequestError as error:  # the device has failed
        print(f"error: {error}; {_RESUME}", file=sys.stderr)
        status = 1
    finally:
        ended = served.pipeline.close(_CLOSE_S)
    if not ended:  # a normal exit would wait for a stuck thread
        os._exit(status)
    return status


class _Display:
    """A progress bar in a terminal, and elsewhere a log line from time to time."""

    def __init__(self, total: int) -> None:
        columns = (BarColumn(), MofNCompleteColumn(), TextColumn("rows, {task.fields[failed]:,} failed"))
        heard = TextColumn("{task.description}", markup=False)
        self.bar = Progress(*columns, TimeRemainingColumn(), heard, console=Console(stderr=True), refresh_per_second=2)
        self._total = total
        self.resumed_at = 0
        self.started = self._logged = time.monotonic()

    def show(self, done: Checkpoint) -> None:
        if not self.bar.task_ids:
            self.bar.add_task("", total=self._total, completed=done.rows, failed=done.failed)
            self.resumed_at = done.rows
        self.bar.update(self.bar.task_ids[0], completed=done.rows, failed=done.failed, description="")
        self._log(f"{done.rows} of {self._total} rows, {done.failed} failed")

    def show_heard(self, place: str, heard: Heard) -> None:
        of_all = f" of {timedelta(seconds=round(heard.of_seconds))}" if heard.of_seconds else ""
        line = f"{quoted(place, 100)}: {timedelta(seconds=round(heard.seconds))}{of_all}"
        self.bar.update(self.bar.task_ids[0], description=line)
        self._log(line)

    def _log(self, line: str) -> None:
        if not self.bar.console.is_terminal and time.monotonic() - self._logged > _LOG_EVERY_S:
            self._logged = time.monotonic()
            log.info("%s", line)


def _summary(done: Checkpoint, display: _Display, run: Run, options: Options, generates: bool) -> str:
    seconds = time.monotonic() - display.started
    rate = (done.rows - display.resumed_at) / seconds
    resumed = f", resuming after {display.resumed_at:,}" if display.resumed_at else ""
    lines = [f"Wrote {done.rows:,} rows to {options.out} in {seconds:.1f} s ({rate:,.0f} a second){resumed}."]
    if done.failed:
        lines.append(f"Rows that failed: {done.failed:,}. The first error is in {done.first_error}")
    if done.truncated:
        or_answer = ", or whose answer ended at a limit" if generates else ""
        lines.append(f"Rows whose text was cut to fit the model{or_answer}: {done.truncated:,}.")
    return "\n".join(lines + run.notes)
