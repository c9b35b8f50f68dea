"""What each caller has had answered. A worker's counts are merged into the server's."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client.metrics_core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

Counts = Counter[tuple[str, str, str]]  # by unit, caller and model
_MEANINGS = {
    "inputs": "Inputs that were answered.",
    "tokens": "Tokens that ran for them, without padding; a row that is not text counts as one.",
}


class Usage(Collector):
    """Only the event loop may change it."""

    def __init__(self) -> None:
        self.counts: Counts = Counter()

    def add(self, caller: str, model: str, inputs: int, tokens: int) -> None:
        self.counts["inputs", caller, model] += inputs
        self.counts["tokens", caller, model] += tokens

    def take(self) -> Counts:
        taken, self.counts = self.counts, Counter()
        return taken

    def collect(self) -> Iterator[Metric]:
        families = {
            unit: CounterMetricFamily(f"ortserve_caller_{unit}", meaning, labels=["caller", "model"])
            for unit, meaning in _MEANINGS.items()
        }
        for (unit, *labels), count in dict(self.counts).items():
            families[unit].add_metric(labels, count)
        yield from families.values()
