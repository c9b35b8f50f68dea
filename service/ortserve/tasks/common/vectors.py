"""What the tasks whose prediction is a vector share."""

from ortserve.bundle.manifest import Interface
from ortserve.tasks.common.agreement import Agreement, OutputPairs, cosines
from ortserve.tasks.common.base import P, Task
from ortserve.tasks.common.scoring import VECTOR, Scoring


class VectorTask(Task[P]):
    @staticmethod
    def agreement(pairs: OutputPairs) -> Agreement:
        return Agreement(cosine=cosines(pairs))

    @staticmethod
    def scoring(interface: Interface) -> Scoring:
        return VECTOR
