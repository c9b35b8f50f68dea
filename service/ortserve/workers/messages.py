"""What the server and its workers tell each other, besides rows."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ortserve.config.discovery import ModelEntry
from ortserve.config.server import Settings
from ortserve.executor.checked import CheckedPlan
from ortserve.executor.queue import Queue
from ortserve.executor.row_sizes import RowSizes
from ortserve.loading.bundles import Built
from ortserve.models.routes import ModelState
from ortserve.telemetry.histograms import Durations, Series
from ortserve.telemetry.metrics import Backlog
from ortserve.telemetry.usage import Counts
from ortserve.workers.remote_shadow import RemoteShadow

TICK_S = 0.1  # how often each side brings the other up to date

QueueId = tuple[int, str]  # a version's serial, and the name of a graph
QueueCost = tuple[float, float]  # `Queue.token_seconds` and `Queue.row_length`
# For each model: its state without what lives in the server's process, its versions' serials, and its shadows.
PublishedRoutes = dict[str, tuple[ModelState, dict[str, int], list[RemoteShadow]]]


def cost_of(queue: Queue) -> QueueCost:
    return queue.token_seconds, queue.row_length


class Start(NamedTuple):
    """A worker reads this from its standard input, since the settings hold the API key."""

    settings: Settings
    column: int  # of the shared totals
    channel: int  # these three are file descriptors
    listener: int
    totals: int


class VersionSpec(NamedTuple):
    """All that a worker needs to encode and decode for one version."""

    slot: int  # of the shared totals
    entry: ModelEntry
    built: Built
    files: dict[str, bytes]  # the task's. By the time that a worker is replaced, those on disk may be another version's
    own_folder: Path | None  # the server's copy of the files of its hooks or chain, if they have any
    sends_bytes: bool  # see `Task`
    plans: Mapping[str, CheckedPlan]
    queues: dict[str, tuple[RowSizes, int, QueueCost]]  # with the number of streams


class Report(NamedTuple):
    histograms: dict[Series, Durations]  # since the last report
    usage: Counts  # the same
    backlog: Backlog
    fault: str | None
    skipped: dict[int, int]  # by shadow, the requests that it did not get
