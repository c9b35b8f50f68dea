"""TEI serves one model, so its routes name none. Here the path may, and otherwise only one model may fit."""

from collections.abc import Collection

from ortserve.errors import InvalidInputError, NotReadyError
from ortserve.protocols.hugging_face.errors import WrongModelError
from ortserve.serving.repository import Repository
from ortserve.tasks.common.base import Capability

TEI_MODELS = (Capability.EMBED, Capability.EMBED_SPARSE, Capability.CLASSIFY_TEXT)


def chosen_model(repository: Repository, named: str | None, needs: Collection[Capability]) -> str:
    """Any one of the `needs` will do. A lone model is chosen even without it, so that the error can be about it."""
    if named is not None or len(repository.models) == 1:
        return repository.find(named).entry.name
    if not repository.settled:  # the first to be ready need not be the only one that fits
        raise NotReadyError("models are loading; try again shortly")
    fitting = [each.id.model for each in repository.deployments() if each.task.capabilities.intersection(needs)]
    if not fitting:
        raise WrongModelError(f"this route needs {' or '.join(each.value for each in needs)}; this server has none")
    if len(fitting) > 1:
        raise InvalidInputError(f"several models fit ({', '.join(fitting)}); use the base URL /hf/{fitting[0]} for one")
    return fitting[0]
