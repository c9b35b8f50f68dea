"""Queries and documents, and texts that are too long, on the shared server."""

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer

from tests.support.server import error_of
from tests.support.tiny import TEXTS


@pytest.mark.parametrize("side", ["query", "document"])
@pytest.mark.parametrize("prompt", [{}, {"prompt_name": "query"}])
def test_input_type_embeds_as_sentence_transformers(server, zoo, side, prompt):
    expected = getattr(SentenceTransformer(str(zoo / "embedder")), f"encode_{side}")(TEXTS, **prompt)
    np.testing.assert_allclose(server.predict("embedder", TEXTS, input_type=side, **prompt), expected, atol=1e-5)
    vectors = server.http.post("/embed", json={"inputs": TEXTS, "input_type": side, **prompt}).json()
    np.testing.assert_allclose(vectors, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("model", "side", "cause"), [("embedder", "passage", "'query' or 'document'"), ("bert", "query", "not permitted")]
)
def test_an_input_type_that_means_nothing_is_refused(server, model, side, cause):
    assert cause in error_of(server.post(model, "a", input_type=side), 422)
