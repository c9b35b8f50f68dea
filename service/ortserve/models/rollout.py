"""The guard's verdict: a change takes over only if it answers enough live inputs as the serving version did."""

from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel, Field

from ortserve.config.versions import RolloutConfig
from ortserve.errors import OrtserveError
from ortserve.models.comparison import Comparison, ComparisonReport


class RolloutReport(BaseModel):
    state: Literal["shadowing", "passed", "stopped"]
    needs: RolloutConfig
    versions: dict[str, ComparisonReport] = Field(description="The new or edited ones.")


class Verdict(BaseModel):
    """On an edit that was refused."""

    edit: str  # a digest of the edit, of what it was compared with, and of what it had to reach
    message: str
    reason: str  # for a metric's label
    comparison: RolloutReport


class RolloutStoppedError(OrtserveError):
    def __init__(self, verdict: Verdict, more: str = "") -> None:
        super().__init__(verdict.message + more)
        self.verdict = verdict


def rollout_report(needs: RolloutConfig, comparisons: Sequence[Comparison]) -> RolloutReport:
    has_passed = all(each.compared >= needs.inputs for each in comparisons)
    return RolloutReport(
        state="stopped" if _falling_short(needs, comparisons) else "passed" if has_passed else "shadowing",
        needs=needs,
        versions={each.id.version: each.report() for each in comparisons},
    )


def require_agreement(needs: RolloutConfig, comparisons: Sequence[Comparison], edit: str) -> None:
    """Raises `RolloutStoppedError` if a version has had its inputs and falls short."""
    if not (comparison := _falling_short(needs, comparisons)):
        return
    report = comparison.report()
    agreement = comparison.agreement()
    causes = [
        f"the rollout was stopped: the agreement of version {comparison.id.version} is {agreement:.1%} on "
        f"{report.compared} live inputs, and rollout.agreement is {needs.agreement:.1%}",
        *report.changes,
        *([f"it failed on {report.errors} of them, last with {report.last_error}"] if report.errors else []),
    ]
    mostly_errors = 2 * report.errors > (1 - agreement) * report.compared
    reason = next((each.reason for each in comparison.changes), "errors" if mostly_errors else "disagreement")
    whole = rollout_report(needs, comparisons)
    raise RolloutStoppedError(Verdict(edit=edit, message="; ".join(causes), reason=reason, comparison=whole))


def _falling_short(needs: RolloutConfig, comparisons: Sequence[Comparison]) -> Comparison | None:
    judged = (each for each in comparisons if each.compared >= needs.inputs)
    return next((each for each in judged if each.agreement() < needs.agreement), None)
