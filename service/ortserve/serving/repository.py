"""The models of one server, and the state that each is in. ortserve.serving.lifecycle changes them."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain

from ortserve.config.discovery import ModelEntry
from ortserve.config.server import Settings
from ortserve.errors import InvalidInputError, UnknownModelError, quoted
from ortserve.serving.deployment import Deployment
from ortserve.serving.load_job import LoadJob
from ortserve.serving.memory import MemoryBudget
from ortserve.serving.metrics import Metrics
from ortserve.serving.served_model import ServedModel
from ortserve.serving.shadows import Shadows
from ortserve.serving.shares import Share
from ortserve.serving.tracing import open_tracer
from ortserve.serving.warning_log import WarningLog


class Followers:
    """Other processes that answer for the same models. These are none; see ortserve.workers."""

    def introducing(self, deployment: Deployment, job: LoadJob) -> AbstractContextManager[None]:
        """Enters once they can all answer for the deployment, which then takes over."""
        return nullcontext()

    def note_change(self) -> None:
        """From any thread."""

    def faults(self) -> list[str | None]:
        return []


class Repository:
    def __init__(
        self,
        entries: Sequence[ModelEntry],
        settings: Settings,
        used_memory: Share | None = None,
        warnings: WarningLog | None = None,
    ) -> None:
        self.warnings = warnings or WarningLog()
        # Replaced, never edited, so that readers need no lock.
        self.models = {entry.name: ServedModel(entry) for entry in entries}
        self.settings, self.memory = settings, MemoryBudget(settings.max_queue_bytes, used_memory)
        self.metrics, self.tracer = Metrics(self.memory), open_tracer()
        self.draining = False
        self.broken = False  # a model that is not optional failed to load at the start
        self.first_loads = set(self.models)  # the models of the start that have yet to be ready or to fail
        self.followers = Followers()
        self.shadows = Shadows(self.all_deployments, self.metrics)

    @property
    def settled(self) -> bool:
        """Whether the models that were there at the start have had their first load."""
        return not self.first_loads

    @property
    def why_not_ready(self) -> str | None:
        """A model that is added or changed later never takes the others out of service."""
        if self.draining or self.broken:
            return "the server is shutting down"
        if not self.settled:
            return "models are loading"
        # An empty server that takes requests to load must stay where those can reach it.
        return self.fault if self.deployments() or self.settings.allow_control else "no model is served"

    @property
    def fault(self) -> str | None:
        """A failed device, or a thread that is stuck or dead."""
        essential = (each for model in self.models.values() for each in model.essential)
        faults = chain((each.pipeline.fault for each in essential), self.followers.faults())
        return next(filter(None, faults), None)

    @property
    def default_name(self) -> str | None:
        return next((name for name, model in self.models.items() if model.entry.config.default), None)

    def deployments(self) -> list[Deployment]:
        """Of each model that answers now, the version with the most traffic. The default model's is first."""
        return [deployment for model in self.default_first() if (deployment := model.deployment)]

    def all_deployments(self) -> list[Deployment]:
        return [each for model in self.models.values() for each in model.routing.deployments.values()]

    def find(self, name: str | None) -> ServedModel:
        models = self.models
        if name is None:
            for model in models.values():
                if len(models) == 1 or model.entry.config.default:
                    return model
            if models:
                raise InvalidInputError(f"model: name one of {', '.join(models)}, as in /predict/<model>")
        elif name in models:
            return models[name]
        raise UnknownModelError(f"there is no model {quoted(name)}; this server has {', '.join(models) or 'none'}")

    def start_draining(self) -> None:
        self.draining = True

    def default_first(self) -> list[ServedModel]:
        return sorted(self.models.values(), key=lambda model: not model.entry.config.default)
