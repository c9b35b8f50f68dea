"""The protocols that the server speaks."""

from ortserve.protocols import cohere, native, openai, v2
from ortserve.serving.service import Service
from ortserve.web.protocol import Protocol


def all_protocols(service: Service) -> list[Protocol]:
    return [module.protocol(service) for module in (native, openai, cohere, v2)]
