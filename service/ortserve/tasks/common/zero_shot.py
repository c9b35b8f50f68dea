"""The parameters with which a request names its own labels."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, StringConstraints, model_validator

from ortserve.tasks.common.labels import RankingParameters

_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=500)]


def _between_commas(labels: Any) -> Any:
    return [label for label in labels.split(",") if label.strip()] if isinstance(labels, str) else labels


class ZeroShotParameters(RankingParameters):
    repeatable: ClassVar[tuple[str, ...]] = ("candidate_labels",)
    needs_labels: ClassVar[tuple[str, ...]] = ("top_k", "multi_label", "hypothesis_template")

    candidate_labels: Annotated[
        Annotated[list[_Text], Field(min_length=1, max_length=2000)] | None, BeforeValidator(_between_commas)
    ] = Field(None, description="Labels to choose from, as a list or between commas.")
    multi_label: bool = Field(False, description="Scores each of the candidate labels on its own.")
    hypothesis_template: _Text | None = Field(None, description="A sentence with {} where a candidate label goes.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.hypothesis_template and self.hypothesis_template.count("{}") != 1:
            raise ValueError('hypothesis_template: write {} once, where the label goes, as in "This is about {}."')
        if not self.candidate_labels and (
            idle := [name for name in self.needs_labels if getattr(self, name) and name in self.model_fields_set]
        ):
            raise ValueError(f"{idle[0]}: it has no effect without candidate_labels")
        return self

    def sentences(self, usual_template: str) -> list[str]:
        return [
            (self.hypothesis_template or usual_template).replace("{}", each) for each in self.candidate_labels or ()
        ]

    def ranking(self, scores: Any) -> list[dict[str, Any]]:
        """Every label, unless the request sets `top_k`."""
        scored = sorted(zip(self.candidate_labels or (), scores.tolist(), strict=True), key=lambda each: -each[1])
        count = self.top_k if "top_k" in self.model_fields_set else None
        return [{"label": label, "score": score} for label, score in scored[:count]]
