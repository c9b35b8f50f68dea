"""The Open Inference Protocol (KServe v2, Triton) over REST."""

from ortserve.protocols.v2.infer import Infer
from ortserve.protocols.v2.repository import repository_routes
from ortserve.protocols.v2.routes import status_routes
from ortserve.service import Service
from ortserve.statuses import BAD_VALUE_IS_400
from ortserve.web.errors import ErrorFormat
from ortserve.web.protocol import Protocol


def protocol(service: Service) -> Protocol:
    errors = ErrorFormat(lambda status, code, message: {"error": message}, BAD_VALUE_IS_400)
    routes = status_routes(service)
    routes.routes += repository_routes(service).routes
    return Protocol(
        "Open Inference Protocol", errors, [Infer(service)], routes, probe_paths=("/v2/health/",), prefixes=("/v2",)
    )
