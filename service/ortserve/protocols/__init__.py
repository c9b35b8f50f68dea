"""The protocols that the server speaks."""

from ortserve.protocols import cohere, hugging_face, native, openai, torchserve, v2
from ortserve.service import Service
from ortserve.web.protocol import Protocol


def all_protocols(service: Service) -> list[Protocol]:
    return [module.protocol(service) for module in (native, openai, cohere, v2, hugging_face, torchserve)]
