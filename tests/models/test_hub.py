import numpy as np
import pytest
import transformers

import ortserve
from tests.support.devices import GPU_PROVIDERS
from tests.support.server import serving
from tests.support.service import service_for
from tests.support.tiny import TEXTS

pytestmark = pytest.mark.hub

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
EMBEDDINGS = "sentence-transformers/all-MiniLM-L6-v2"
INPUTS = [*TEXTS, "An hour too long, and it shows. " * 200]


def test_sentiment_equals_transformers_and_starts_again_offline(tmp_path):
    expected = transformers.pipeline("text-classification", SENTIMENT, device="cpu")(INPUTS, truncation=True)
    for env in ({}, {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}):
        with serving(SENTIMENT, "--provider", "cpu", cache=tmp_path / "cache", env=env) as server:
            answer = server.http.post("/predict", json={"inputs": INPUTS}).json()
            assert ("converting" in server.log) == (not env)
        assert [best for best, _ in answer["predictions"]] == [
            {"label": each["label"], "score": pytest.approx(each["score"], abs=1e-4)} for each in expected
        ]
        assert answer["truncated"] == [len(TEXTS)]


def test_embeddings_equal_sentence_transformers(cache):
    from sentence_transformers import SentenceTransformer

    with serving(EMBEDDINGS, "--provider", "cpu", cache=cache) as server:
        vectors = server.predict("all-MiniLM-L6-v2", INPUTS)
    np.testing.assert_allclose(vectors, SentenceTransformer(EMBEDDINGS, device="cpu").encode(INPUTS), atol=1e-4)


@pytest.mark.parametrize("provider", GPU_PROVIDERS)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 5e-3)])
def test_embeddings_on_a_gpu_equal_sentence_transformers(cache, provider, precision, tolerance):
    from sentence_transformers import SentenceTransformer

    flags = ["--provider", provider, "--precision", precision]
    with serving(EMBEDDINGS, *flags, cache=cache) as server:
        vectors = server.predict("all-MiniLM-L6-v2", INPUTS)
        execution = server.status("all-MiniLM-L6-v2")["execution"]
    assert (execution["provider"], execution["precision"]) == (provider, precision)
    np.testing.assert_allclose(vectors, SentenceTransformer(EMBEDDINGS, device="cpu").encode(INPUTS), atol=tolerance)


@pytest.mark.usefixtures("own_cache")
def test_a_repository_with_only_onnx_files_pools_as_its_original():
    from sentence_transformers import SentenceTransformer

    with ortserve.load("Xenova/all-MiniLM-L6-v2", provider="cpu") as model:
        np.testing.assert_allclose(
            model.predict(INPUTS), SentenceTransformer(EMBEDDINGS, device="cpu").encode(INPUTS), atol=1e-4
        )


@pytest.mark.usefixtures("own_cache")
def test_entities_at_the_end_of_a_long_text():
    text = "The weather stayed mild all week. " * 300 + "Then Angela Merkel flew to Lisbon."
    with ortserve.load("dslim/bert-base-NER", provider="cpu") as model:
        (entities,) = model.predict(text)
    assert [(each["label"], text[each["start"] : each["end"]]) for each in entities] == [
        ("PER", "Angela Merkel"),
        ("LOC", "Lisbon"),
    ]


@pytest.mark.usefixtures("own_cache")
def test_e5_gets_the_prompt_of_each_side():
    from sentence_transformers import SentenceTransformer

    prompts = {"query": "query: ", "document": "passage: "}
    reference = SentenceTransformer("intfloat/e5-small-v2", device="cpu")
    with ortserve.load("intfloat/e5-small-v2", provider="cpu", prompts=prompts) as model:
        for side, prompt in prompts.items():
            expected = reference.encode([prompt + each for each in INPUTS])
            np.testing.assert_allclose(model.predict(INPUTS, input_type=side), expected, atol=1e-4)


@pytest.mark.anyio
async def test_colbert_scores_as_sentence_transformers(cache):
    from sentence_transformers import MultiVectorEncoder

    reference = MultiVectorEncoder("colbert-ir/colbertv2.0", device="cpu")
    (scores,) = reference.similarity(reference.encode_query(["a good movie"]), reference.encode_document(INPUTS))
    async with service_for("colbert-ir/colbertv2.0", cache) as service:
        results = (await service.http.post("/rerank", json={"query": "a good movie", "texts": INPUTS})).json()
    served = {each["index"]: each["score"] for each in results}
    assert served == pytest.approx(dict(enumerate(scores.tolist())), abs=1e-3)
