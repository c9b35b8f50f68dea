"""Models that read queries and documents differently, against the library's own calls."""

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer, SparseEncoder

import ortserve
from tests.support import saved, tiny

pytestmark = pytest.mark.usefixtures("own_cache")

TEXTS = [*tiny.TEXTS, "good " * 60]
METHODS = {None: "encode", "query": "encode_query", "document": "encode_document"}
PROMPTS = {"query": "it is a ", "document": "we "}


def assert_each_side_equals(reference, folder, **keys):
    with ortserve.load(folder, provider="cpu", **keys) as model:
        for side, method in METHODS.items():
            expected = getattr(reference, method)(TEXTS)
            served = model.predict(TEXTS, input_type=side)
            if isinstance(reference, SparseEncoder):
                expected = expected.to_dense().numpy()
                served = [dense(each, expected.shape[1]) for each in served]
            np.testing.assert_allclose(served, expected, atol=1e-4, err_msg=method)


def dense(listed, size):
    vector = np.zeros(size)
    vector[[each["index"] for each in listed]] = [each["value"] for each in listed]
    return vector


def test_each_side_has_its_own_prompt_and_length(tmp_path):
    model = SentenceTransformer(str(saved.embedder(tmp_path, include_prompt=False, prompts=PROMPTS)))
    model[0].query_length, model[0].document_length = 10, 30
    assert_each_side_equals(model, saved.save(model, tmp_path / "lengths"))


def test_sparse_embeddings_have_sides(tmp_path):
    folder = saved.sparse_encoder(tmp_path, prompts=PROMPTS)
    assert_each_side_equals(SparseEncoder(str(folder)), folder)


def test_a_passage_prompt_is_not_used_for_documents_and_a_warning_says_so(tmp_path, logged_warnings):
    folder = saved.embedder(tmp_path, prompts={"passage": "we "})
    assert_each_side_equals(SentenceTransformer(str(folder)), folder)
    assert "add `prompts: {document: 'we '}`" in logged_warnings()
