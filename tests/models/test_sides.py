"""Static models, and models that read queries and documents differently, against the library's own calls."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from sentence_transformers import SentenceTransformer, SparseEncoder
from sentence_transformers.base.modules import Dense, Normalize, Router, Transformer
from sentence_transformers.sentence_transformer.modules import Pooling, StaticEmbedding
from sentence_transformers.sparse_encoder.modules import SparseStaticEmbedding, SpladePooling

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


def table(**options):
    return StaticEmbedding(tiny.wordpiece_tokenizer(**options), embedding_dim=16)


def test_a_static_model(tmp_path):
    model = SentenceTransformer(modules=[table()], prompts={"query": "it is "})
    assert_each_side_equals(model, folder := saved.save(model, tmp_path / "m"))
    with ortserve.load(folder, provider="cpu") as served:
        text = "good " * 9000 + "bad " * 9000
        np.testing.assert_allclose(served.predict(text, truncate=False), model.encode([text]), atol=1e-3)
        assert served.predict("") == [[0] * 16]


def test_a_model2vec_folder_with_half_precision_weights_and_a_limit(tmp_path):
    tokenizer = tiny.wordpiece_tokenizer().backend_tokenizer
    tokenizer.enable_truncation(10)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    weights = {"embeddings": torch.randn(len(tiny.VOCABULARY), 16).half()}
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    kinds = {".": "StaticEmbedding", "1_Normalize": "Normalize"}
    modules = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kinds[path]}"}
        for n, path in enumerate(kinds)
    ]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    (tmp_path / "config.json").write_text('{"model_type": "model2vec", "architectures": ["StaticModel"]}')
    assert_each_side_equals(SentenceTransformer(str(tmp_path)).float(), tmp_path)
    assert "at most 10 tokens" in saved.refusal(tmp_path, max_length=11)


def static_queries(folder, **options):
    documents = [Transformer(saved.encoder(folder)), Pooling(16)]
    return [Router.for_query_document([table(do_lower_case=False)], documents, **options), Normalize()]


def two_heads(folder):
    return [Transformer(saved.encoder(folder)), Pooling(16), Router.for_query_document([Dense(16, 8)], [Dense(16, 8)])]


def mapped_routes(folder):
    routes = {"small": [table()], "large": [Transformer(saved.encoder(folder)), Pooling(16)]}
    return [Router(routes, "small", route_mappings={("query", None): "small", ("document", "text"): "large"})]


@pytest.mark.parametrize("modules", [static_queries, two_heads, mapped_routes])
def test_routers(tmp_path, modules):
    folder = saved.save(SentenceTransformer(modules=modules(tmp_path), prompts=PROMPTS), tmp_path / "m")
    assert_each_side_equals(SentenceTransformer(str(folder)), folder)


def test_a_sparse_router_that_runs_no_model_for_a_query(tmp_path):
    reader = Transformer(saved.encoder(tmp_path, transformers.BertForMaskedLM), transformer_task="fill-mask")
    queries = SparseStaticEmbedding(reader.tokenizer, torch.rand(len(tiny.VOCABULARY)))
    router = Router.for_query_document([queries], [reader, SpladePooling("max")])
    folder = saved.save(SparseEncoder(modules=[router]), tmp_path / "m")
    assert_each_side_equals(SparseEncoder(str(folder)), folder)


@pytest.mark.parametrize(
    ("modules", "cause"),
    [
        (lambda folder: [Router({"qry": [table()], "doc": [table()]})], "none is for a query"),
        (lambda folder: static_queries(folder, default_route=None, allow_empty_key=False), "`default_route`"),
    ],
)
def test_a_router_without_a_route_for_some_texts_is_refused(tmp_path, modules, cause):
    assert cause in saved.refusal(saved.save(SentenceTransformer(modules=modules(tmp_path)), tmp_path / "m"))


def test_the_modules_and_weights_inside_a_router_are_checked(tmp_path):
    folder = saved.save(SentenceTransformer(modules=static_queries(tmp_path)), tmp_path / "m")
    weights = safetensors.torch.load_file(file := folder / "document_0_Transformer/model.safetensors")
    safetensors.torch.save_file({name: x for name, x in weights.items() if "query" not in name}, file)
    assert "no weights for encoder.layer.0.attention.self.query" in saved.refusal(folder)
    config = folder / "router_config.json"
    config.write_text(config.read_text().replace("pooling.Pooling", "lstm.LSTM"))
    assert "LSTM is not supported" in saved.refusal(folder)
