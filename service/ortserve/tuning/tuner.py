"""Picks among targets by timing them, and remembers the result for this bundle and machine."""

from collections.abc import Sequence

from ortserve import __version__
from ortserve.bundle.cache import Cache
from ortserve.bundle.folder import Bundle
from ortserve.bundle.identity import digest
from ortserve.child import Children, Progress
from ortserve.config.model import ModelConfig
from ortserve.config.source import Source
from ortserve.errors import ConversionError, OrtserveError
from ortserve.runtime.cpu import processor_name, usable_cores
from ortserve.runtime.ort import installed_wheels
from ortserve.runtime.providers.base import Target
from ortserve.tuning.plan import Candidate, Plan
from ortserve.tuning.trial import TrialRequest
from ortserve.tuning.variants import rewrites_version

_NEAR_TIE = 0.9  # trials this short are no more exact than that


class Tuner:
    def __init__(
        self, bundle: Bundle, targets: Sequence[Target], config: ModelConfig, cache: Cache, source: Source | None
    ) -> None:
        """Only the torch provider needs the `source`."""
        self._bundle, self._targets, self._config, self._cache, self._source = bundle, targets, config, cache, source
        machine = (processor_name(), usable_cores(), installed_wheels(), __version__, rewrites_version())
        self._key = digest(
            bundle.manifest.version, targets, config.batching.max_size, config.buckets, config.tf32, machine
        )

    def remembered(self) -> Plan | None:
        return self._cache.read("plans", self._key, Plan)

    def tune(self, children: Children, progress: Progress) -> Plan:
        plan = choose([self._trial(target, children, progress) for target in self._targets])
        self._cache.write("plans", self._key, plan)
        return plan

    def _trial(self, target: Target, children: Children, progress: Progress) -> Candidate:
        progress(f"timing {target}")
        request = TrialRequest(
            folder=self._bundle.folder,
            target=target,
            max_size=self._config.batching.max_size,
            buckets=self._config.buckets,
            tf32=self._config.tf32,
            cache_dir=self._cache.root,
            source=self._source,
        )
        arguments = {"request": request.model_dump(mode="json")}
        try:
            return Candidate.model_validate(children.call("ortserve.tuning.trial:trial", arguments, progress))
        except OrtserveError as error:
            return Candidate(target=target, verdict=str(error))


def choose(candidates: list[Candidate]) -> Plan:
    """The fastest wins; of those nearly as fast, the one that needs the least memory."""
    working = [candidate for candidate in candidates if candidate.setup]
    if not working:
        raise ConversionError("; ".join(dict.fromkeys(candidate.verdict for candidate in candidates)))
    fastest = max(working, key=lambda candidate: candidate.rows_per_second)
    close = [each for each in working if each.rows_per_second >= fastest.rows_per_second * _NEAR_TIE]
    winner = min(close, key=lambda candidate: candidate.memory_mb)
    for candidate in working:
        candidate.verdict = "about as fast, but needs more memory" if candidate in close else "slower"
    winner.verdict = "chosen: the fastest" if winner is fastest else "chosen: about as fast, with less memory"
    assert winner.setup is not None
    return Plan(setup=winner.setup, candidates=candidates)
