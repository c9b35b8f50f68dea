"""What the tasks that take a recording share."""

from pathlib import Path
from typing import Any

from ortserve.bundle.manifest import Interface
from ortserve.config.server import InputLimits
from ortserve.extras import require_extra
from ortserve.tasks.common.audio import example_sound
from ortserve.tasks.common.base import PATIENT_QUEUE_SECONDS, Cost, P, Task


class AudioTask(Task[P]):
    takes_files = True
    least_cost = Cost.LIGHT
    usual_queue_seconds = PATIENT_QUEUE_SECONDS

    def __init__(self, interface: Interface, folder: Path, limits: InputLimits) -> None:
        super().__init__(interface, folder, limits)
        require_decoder()

    def example(self) -> Any:
        return example_sound()


def require_decoder() -> None:
    require_extra("audio", "a model that takes sound", "av")
