"""Hugging Face's clients: Text Embeddings Inference (TEI), and `huggingface_hub.InferenceClient`."""

from ortserve.protocols.hugging_face.errors import ERRORS
from ortserve.protocols.hugging_face.inference_client import AnyTask
from ortserve.protocols.hugging_face.status import status_routes
from ortserve.protocols.hugging_face.tei import Embed, EmbedAll, EmbedSparse, Predict, Rerank, Similarity
from ortserve.protocols.hugging_face.tokens import Tokenize
from ortserve.service import Service
from ortserve.web.protocol import Protocol


def protocol(service: Service) -> Protocol:
    kinds = (AnyTask, Embed, EmbedAll, EmbedSparse, Predict, Rerank, Similarity, Tokenize)
    endpoints = [each(service) for each in kinds]
    routes = status_routes(service)
    return Protocol("Hugging Face", ERRORS, endpoints, routes, probe_paths=("/health",), prefixes=("/hf",))
