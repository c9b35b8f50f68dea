"""What the server and its workers tell each other, besides rows."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from ortserve.batching.queue import Limits
from ortserve.config.discovery import ModelEntry
from ortserve.config.server import Settings
from ortserve.serving.bundles import Built
from ortserve.serving.metrics import Backlog
from ortserve.serving.row_sizes import RowSizes
from ortserve.serving.tallies import Series, Tally

TICK_S = 0.1  # how often each side brings the other up to date

QueueId = tuple[int, str]  # a deployment's key, and the name of a graph


class Start(NamedTuple):
    """A worker reads this from its standard input, since the settings hold the API key."""

    settings: Settings
    column: int  # on the board
    channel: int  # these three are file descriptors
    listener: int
    board: int


class QueueCost(NamedTuple):
    token_seconds: float
    row_seconds: float
    streams: int


class Blueprint(NamedTuple):
    """All that a worker needs to encode and decode for one deployment."""

    entry: ModelEntry
    built: Built
    files: dict[str, bytes]  # the task's. By the time that a worker is replaced, those on disk may be another version's
    sends_bytes: bool  # see `Task`
    queues: dict[str, tuple[RowSizes, Limits, QueueCost]]


class ShadowState(NamedTuple):
    number: int
    share: float
    follows: Collection[str]
    has_room: bool


class ModelState(NamedTuple):
    entry: ModelEntry
    stage: str | None
    versions: dict[str, tuple[int, str | None]]  # each one's key, and why its device has failed
    traffic: Mapping[str, float]
    shadows: list[ShadowState]


class ServerState(NamedTuple):
    models: dict[str, ModelState]
    first_loads: frozenset[str]
    keys: frozenset[int]  # of the deployments to keep open: those above, and any that is about to take over


class Report(NamedTuple):
    tallies: dict[Series, Tally]  # since the last report
    backlog: Backlog
    fault: str | None
    skipped: dict[int, int]  # by shadow, the requests that it had no room for
