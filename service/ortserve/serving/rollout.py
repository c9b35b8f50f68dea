"""The guard on a reload: an edit takes over only if it answers enough live inputs as the serving version did."""

from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel, Field

from ortserve.config.versions import RolloutConfig
from ortserve.errors import OrtserveError
from ortserve.serving.comparison import Comparison, ComparisonReport


class RolloutStoppedError(OrtserveError):
    def __init__(self, message: str, reason: str, comparison: "RolloutReport") -> None:
        super().__init__(message)
        self.reason = reason  # for a metric's label
        self.comparison = comparison


class RolloutReport(BaseModel):
    state: Literal["shadowing", "passed", "stopped"]
    needs: RolloutConfig
    versions: dict[str, ComparisonReport] = Field(description="The new or edited ones.")

    def report(self) -> "RolloutReport":
        """So that it can stand in for a `Rollout` that has ended."""
        return self


class Verdict(BaseModel):
    """On an edit that was refused."""

    edit: str  # a digest of the edit, of what it was compared with, and of what it had to reach
    message: str
    reason: str
    comparison: RolloutReport


class Rollout:
    def __init__(self, needs: RolloutConfig, comparisons: Sequence[Comparison]) -> None:
        self._needs, self._comparisons = needs, comparisons
        self.state: Literal["shadowing", "passed", "stopped"] = "shadowing"

    @property
    def progress(self) -> str:
        compared = min(each.compared for each in self._comparisons)
        return f"comparing the edit with the serving version: {compared} of {self._needs.inputs} live inputs"

    def has_passed(self) -> bool:
        """Raises `RolloutStoppedError` once a version has had its inputs and falls short."""
        judged = [each for each in self._comparisons if each.compared >= self._needs.inputs]
        for comparison in judged:
            if ((report := comparison.report()).agreement or 0) < self._needs.agreement:
                self.state = "stopped"
                raise self._explained(comparison, report)
        if len(judged) == len(self._comparisons):
            self.state = "passed"
        return self.state == "passed"

    def report(self) -> RolloutReport:
        versions = {each.id.version: each.report() for each in self._comparisons}
        return RolloutReport(state=self.state, needs=self._needs, versions=versions)

    def _explained(self, comparison: Comparison, report: ComparisonReport) -> RolloutStoppedError:
        agreement = report.agreement or 0
        causes = [
            f"the rollout was stopped: the agreement of version {comparison.id.version} is {agreement:.1%} on "
            f"{report.compared} live inputs, and rollout.agreement is {self._needs.agreement:.1%}",
            *report.changes,
            *([f"it failed on {report.errors} of them, last with {report.last_error}"] if report.errors else []),
        ]
        mostly_errors = 2 * report.errors > (1 - agreement) * report.compared
        reasons = [*(each.reason for each in comparison.changes), "errors" if mostly_errors else "disagreement"]
        return RolloutStoppedError("; ".join(causes), reasons[0], self.report())
