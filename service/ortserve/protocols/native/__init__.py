"""ortserve's own API."""

from ortserve.protocols.native.predict import Predict
from ortserve.protocols.native.preview import Preview
from ortserve.protocols.native.status import status_routes
from ortserve.service import Service
from ortserve.web.errors import OWN_ERRORS
from ortserve.web.protocol import Protocol


def protocol(service: Service) -> Protocol:
    routes = status_routes(service)
    return Protocol(
        "predict",
        OWN_ERRORS,
        [Predict(service), Preview(service)],
        routes,
        probe_paths=("/health/",),
        urgent_paths=("/metrics",),
    )
