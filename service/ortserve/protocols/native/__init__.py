"""ortserve's own API."""

from ortserve.protocols.native.predict import Predict
from ortserve.protocols.native.status import status_routes
from ortserve.serving.service import Service
from ortserve.web.errors import OWN_ERRORS
from ortserve.web.protocol import Protocol


def protocol(service: Service) -> Protocol:
    routes = status_routes(service.repository)
    return Protocol("predict", OWN_ERRORS, [Predict(service)], routes, probe_paths=("/health/", "/metrics"))
