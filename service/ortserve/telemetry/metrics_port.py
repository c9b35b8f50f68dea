"""`--metrics-port`: /metrics without a key, for a port that only the monitoring system can reach."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Any, cast

from prometheus_client import start_http_server
from prometheus_client.metrics_core import Metric

from ortserve.errors import ConfigError
from ortserve.telemetry.metrics import Metrics

log = logging.getLogger(__name__)

_WAIT_S = 30


class _FromLoop:
    """Collects the metrics on the event loop, which owns them, for an HTTP server that has its own threads."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._loop = asyncio.get_running_loop()

    def collect(self) -> Iterable[Metric]:
        async def collected() -> list[Metric]:
            return list(self._metrics.collectors.collect())

        return asyncio.run_coroutine_threadsafe(collected(), self._loop).result(_WAIT_S)

    def restricted_registry(self, names: object) -> "_FromLoop":
        return self


@asynccontextmanager
async def serving_metrics(metrics: Metrics, host: str, port: int) -> AsyncIterator[None]:
    try:
        server, _ = start_http_server(port, host, cast(Any, _FromLoop(metrics)))
    except OSError as error:
        raise ConfigError(f"--metrics-port: cannot listen on port {port}: {error.strerror}") from error
    log.info("metrics are on port %d", server.server_port)
    try:
        yield
    finally:
        await asyncio.to_thread(server.shutdown)
        server.server_close()
