"""ColBERT in each of its formats, against sentence-transformers' MultiVectorEncoder."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from sentence_transformers import MultiVectorEncoder
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.multi_vector_encoder.modules import HierarchicalTokenPooling, MultiVectorMask

import ortserve
from tests.support import saved, tiny
from tests.support.service import service_for

pytestmark = [pytest.mark.usefixtures("own_cache"), pytest.mark.anyio]

TEXTS = [*tiny.TEXTS, "good " * 60]
FIXED = {"strategy": "fixed", "length": 12}


def colbert(folder, expansion=FIXED, more=(), **options):
    modules = [
        Transformer(saved.encoder(folder), document_length=30, query_expansion=expansion),
        Dense(16, 8, bias=False, activation_function=None, module_input_name="token_embeddings"),
        MultiVectorMask(skiplist_words=list(".,!?")),
        Normalize(module_input_name="token_embeddings"),
        *more,
    ]
    model = MultiVectorEncoder(modules=modules, prompts={"query": "q ", "document": "d "}, **options)
    return saved.save(model, folder / "m")


def write_json(file, content):
    file.write_text(json.dumps(content))


def stanford_colbert(folder):
    tiny.save_text_model(folder, transformers.BertModel, **saved.ONE_LAYER)
    weights = {f"bert.{name}": x for name, x in safetensors.torch.load_file(folder / "model.safetensors").items()}
    safetensors.torch.save_file(weights | {"linear.weight": torch.randn(8, 16)}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    write_json(folder / "config.json", config | {"architectures": ["HF_ColBERT"]})
    settings = {"query_token_id": "q", "doc_token_id": "d", "query_maxlen": 10, "doc_maxlen": 20}
    write_json(folder / "artifact.metadata", settings)
    return folder


def pylate_colbert(folder, **settings):
    """PyLate states a limit one short of a document's length, since it adds the marker afterwards."""
    tiny.save_text_model(folder, transformers.BertModel, **saved.ONE_LAYER)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 29})
    (folder / "1_Dense").mkdir()
    dense = {"in_features": 16, "out_features": 8, "bias": False, "activation_function": "torch.nn.Identity"}
    write_json(folder / "1_Dense/config.json", dense)
    safetensors.torch.save_file({"linear.weight": torch.randn(8, 16)}, folder / "1_Dense/model.safetensors")
    kinds = {"": "sentence_transformers.models.Transformer", "1_Dense": "pylate.models.Dense.Dense"}
    modules = [{"idx": n, "name": str(n), "path": path, "type": kinds[path]} for n, path in enumerate(kinds)]
    write_json(folder / "modules.json", modules)
    settings |= {"query_prefix": "q ", "document_prefix": "d ", "query_length": 12, "document_length": 30}
    write_json(folder / "config_sentence_transformers.json", settings | {"skiplist_words": [",", "!"]})
    return folder


def assert_same_vectors(served, expected):
    for ours, theirs in zip(served, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


async def post(service, path, **body):
    response = await service.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


@pytest.mark.parametrize(
    "save",
    [
        colbert,
        lambda folder: colbert(folder, {"strategy": "min", "length": 12, "attend": True}, truncate_dim=4),
        lambda folder: colbert(folder, None, similarity_fn_name="meanmaxsim"),
        stanford_colbert,
        lambda folder: pylate_colbert(folder, model_type="ColBERT"),
        pylate_colbert,
    ],
    ids=["masked expansion", "attended expansion", "no expansion", "Stanford", "PyLate", "early PyLate"],
)
async def test_vectors_and_scores(tmp_path, cache, save):
    reference = MultiVectorEncoder(str(folder := save(tmp_path)))
    queries, documents = reference.encode_query(TEXTS), reference.encode_document(TEXTS)
    async with service_for(folder, cache) as service:
        for side, expected in {None: documents, "document": documents, "query": queries}.items():
            answer = await post(service, "/predict", inputs=TEXTS, parameters={"input_type": side})
            assert_same_vectors(answer["predictions"], expected)
        for query, scores in zip(TEXTS, reference.similarity(queries, documents).tolist(), strict=True):
            results = (await post(service, "/v2/rerank", query=query, documents=TEXTS))["results"]
            served = {each["index"]: each["relevance_score"] for each in results}
            assert served == pytest.approx(dict(enumerate(scores)), abs=1e-4)
        assert (await service.http.get(f"/models/{folder.name}")).json()["verification"]["padding"]


async def test_teis_routes(tmp_path, cache):
    reference, texts = MultiVectorEncoder(str(folder := colbert(tmp_path))), tiny.TEXTS[:3]
    queries, documents = reference.encode_query(texts), reference.encode_document(texts)
    async with service_for(folder, cache) as service:
        for path in ("/embed_all", "/hf/m"):
            assert_same_vectors(await post(service, path, inputs=texts), documents)
            assert_same_vectors(await post(service, path, inputs=texts, prompt_name="query"), queries)
        best, *_ = await post(service, "/rerank", query=texts[0], texts=texts, raw_scores=True)
        assert best["score"] == pytest.approx(reference.similarity(queries[:1], documents).max().item(), abs=1e-4)
        assert (await service.http.post("/embed", json={"inputs": "a"})).status_code == 424
        assert (await service.http.get("/info")).json()["max_input_length"] == 30


async def test_a_long_document_gets_the_score_of_its_best_window(tmp_path, cache):
    """Beside 2 special tokens and the marker, a window has 27 words, of which 21 are new."""
    reference, words = MultiVectorEncoder(str(folder := colbert(tmp_path))), list(np.random.choice(tiny.WORDS, 60))
    windows = reference.encode_document([" ".join(words[start : start + 27]) for start in (0, 21, 42)])
    scores = reference.similarity(reference.encode_query(["a dog"]), windows)[0]
    async with service_for(folder, cache) as service:
        for chunks in (1, 2, 3):
            body = {"query": "a dog", "documents": [" ".join(words)], "max_chunks_per_doc": chunks}
            answer = await post(service, "/v1/rerank", **body)
            assert answer["results"][0]["relevance_score"] == pytest.approx(scores[:chunks].max().item(), abs=1e-4)
            assert bool(answer["meta"]["warnings"]) == (chunks < 3)


async def test_a_query_runs_once_for_all_its_documents(tmp_path, cache):
    async with service_for(colbert(tmp_path), cache) as service:
        await post(service, "/v1/rerank", query="a dog", documents=["the cat"] * 20)
        (line,) = [each for each in service.metrics.decode().splitlines() if each.startswith("ortserve_batch_size_sum")]
    assert float(line.split()[-1]) == 21


def test_max_length_is_that_of_a_document(tmp_path):
    with ortserve.load(colbert(tmp_path), provider="cpu", max_length=40) as model:
        assert [len(model.predict(TEXTS[-1], input_type=side)[0]) for side in ("query", "document")] == [12, 40]


@pytest.mark.parametrize(
    ("save", "keys", "cause"),
    [
        (saved.embedder, {"task": "multi-vector-embedding"}, "projection would be random"),
        (saved.encoder, {"task": "multi-vector-embedding"}, "projection would be random"),
        (pylate_colbert, {"task": "embedding"}, "saved as a MultiVectorEncoder"),
        (colbert, {"max_length": 8}, "expands each query to 12 tokens"),
        (colbert, {"default_prompt": "query"}, "has no effect"),
        (lambda folder: colbert(folder, more=[HierarchicalTokenPooling(2)]), {}, "TokenPooling is not supported"),
    ],
)
def test_what_is_refused(tmp_path, save, keys, cause):
    assert cause in saved.refusal(save(tmp_path), **keys)
