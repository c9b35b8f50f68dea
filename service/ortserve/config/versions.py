"""The keys of model.yaml that say which version gets which requests."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from ortserve.config.fields import YAML_BLANKS, Section
from ortserve.errors import quoted


def _read_share(written: Any) -> float:
    word = str(written).strip()
    try:
        share = float(word[:-1]) / 100 if word.endswith("%") else float(word)
    except ValueError:
        share = math.nan
    if not 0 <= share <= 1:
        raise ValueError(f"expected a share from 0 to 1, such as 0.1 or 10%, not {quoted(written)}")
    return share


Share = Annotated[float, BeforeValidator(_read_share)]


class RolloutConfig(Section):
    agreement: Share = 0.98
    inputs: int = Field(200, ge=1)


def named_versions(written: Any) -> Any:
    """A version with nothing after its name has only the defaults."""
    if not isinstance(written, dict):
        raise ValueError("expected a name for each version, as in `versions: {v1: {}, v2: {source: ./v2}}`")
    for name in map(str, written):
        if not re.fullmatch(r"[A-Za-z0-9][\w.+-]{0,63}", name, re.ASCII):  # it goes into URLs, headers and paths
            raise ValueError(f"a version's name has up to 64 ASCII letters, digits and ._+-, unlike {quoted(name)}")
    return {str(name): {} if keys in (None, *YAML_BLANKS) else keys for name, keys in written.items()}


def traffic_shares(written: Mapping[str, float | None]) -> dict[str, float]:
    """The share of each version that takes any traffic. The first version takes what the others leave."""
    first, *others = written
    shares = {name: written[name] or 0 for name in others}
    left = round(1 - sum(shares.values()), 9)
    if left < 0:
        raise ValueError(f"versions: their `traffic` adds up to {1 - left:g}, which is more than 1")
    if (stated := written[first]) is not None and not math.isclose(stated, left, abs_tol=1e-6):
        raise ValueError(
            f"versions.{first}.traffic is {stated:g}, but the first version takes what the others leave, which is "
            f"{left:g}; remove the key, or put another version first"
        )
    return {name: share for name, share in ({first: left} | shares).items() if share}
