"""What the caller of a route may see, for the routes that make no predictions."""

from typing import Annotated

from fastapi import Depends, Request

from ortserve.callers import Caller
from ortserve.models.demand import Holds
from ortserve.models.routes import ModelState, Routes
from ortserve.service import Service

CALLER = "ortserve.caller"  # in a request's scope
ACCESS = "ortserve.access"  # in the scope too, once the request has reached the server's own process


class Access:
    def __init__(self, service: Service, caller: Caller) -> None:
        self.caller = caller
        self._service = service

    def routes(self) -> Routes:
        return self._service.routes().seen_by(self.caller.models)

    async def loaded(self, model: str) -> ModelState:
        """Waits for an on-demand model."""
        service = self._service
        if self.routes().find(model).is_loadable:
            service.callers.charge(self.caller, 0)  # as for a prediction
            holds = Holds(service.demand, service.routes)
            await holds.add([model], model, service.settings.timeout_ms)
            holds.release()
        return self.routes().find(model)

    def require_able(self, model: str, version: str | None = None) -> None:
        """Raises unless a request would be answered. It loads nothing."""
        state = self.routes().find(model)
        if not (state.is_loadable and state.can_answer and version in (None, *state.entry.config.versions)):
            state.ready(version)


async def _access_of(request: Request) -> Access:
    access: Access = request.scope[ACCESS]
    return access


WithAccess = Annotated[Access, Depends(_access_of)]
