"""Cohere's APIs for embeddings and reranking."""

from ortserve.protocols.cohere.embed import Embed, EmbedV1
from ortserve.protocols.cohere.rerank import Rerank
from ortserve.service import Service
from ortserve.statuses import BAD_VALUE_IS_400
from ortserve.web.errors import ErrorFormat
from ortserve.web.protocol import Protocol


def protocol(service: Service) -> Protocol:
    errors = ErrorFormat(lambda status, code, message: {"message": message}, BAD_VALUE_IS_400)
    endpoints = (Embed(service), EmbedV1(service), Rerank(service))
    return Protocol("Cohere", errors, endpoints, prefixes=[path for each in endpoints for path in each.paths])
