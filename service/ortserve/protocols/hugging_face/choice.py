"""TEI serves one model, so its routes name none. Here the path may, and otherwise only one model may fit."""

from collections.abc import Collection

from ortserve.errors import InvalidInputError, NotReadyError, listed
from ortserve.models.routes import Routes
from ortserve.protocols.hugging_face.errors import WrongModelError
from ortserve.tasks.common.base import Capability

TEI_MODELS = (Capability.EMBED, Capability.EMBED_SPARSE, Capability.EMBED_TOKENS, Capability.CLASSIFY_TEXT)


def chosen_model(routes: Routes, named: str | None, needs: Collection[Capability]) -> str:
    """Any one of the `needs` will do. A lone model is chosen even if it has none, so that the error names it."""
    if named is not None or len(routes.models) == 1:
        return routes.find(named).entry.name
    if routes.has_unknown_models:  # the first to be ready need not be the only one that fits
        raise NotReadyError("models are loading; try again shortly")
    fitting = list(routes.capable(*needs))
    if not fitting:
        raise WrongModelError(f"this route needs {' or '.join(each.value for each in needs)}; this server has none")
    if len(fitting) > 1:
        raise InvalidInputError(f"several models fit ({listed(fitting)}); use the base URL /hf/{fitting[0]} for one")
    return fitting[0]
