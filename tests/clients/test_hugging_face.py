"""TEI's routes and `InferenceClient`. Those of images, sound and masks are tested beside their models."""

import numpy as np
import pytest
import transformers
from huggingface_hub import InferenceClient
from huggingface_hub.errors import HfHubHTTPError
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.support import tiny
from tests.support.foreign import run_client
from tests.support.pictures import picture, saved
from tests.support.server import serving

TEXTS = list(filter(None, tiny.TEXTS))  # TEI refuses an empty one
LONG = "good " * 99


@pytest.fixture
def client(server):
    return lambda model: InferenceClient(f"{server.url}/hf/{model}", token="unused")


@pytest.fixture(scope="module")
def embedder(zoo):
    return SentenceTransformer(str(zoo / "embedder"), device="cpu")


def pairs(ranking):
    return [(each["label"], pytest.approx(each["score"], abs=1e-4)) for each in ranking]


def test_feature_extraction_and_similarity_equal_sentence_transformers(client, embedder):
    ours, expected = client("embedder"), embedder.encode(TEXTS, normalize_embeddings=True)
    np.testing.assert_allclose(ours.feature_extraction(TEXTS), expected, atol=1e-4)
    np.testing.assert_allclose(ours.feature_extraction(TEXTS[0]), expected[:1], atol=1e-4)
    np.testing.assert_allclose(ours.feature_extraction(TEXTS, normalize=False), embedder.encode(TEXTS), atol=1e-4)
    np.testing.assert_allclose(
        ours.feature_extraction(TEXTS, prompt_name="Meal", dimensions=5),
        embedder.encode(TEXTS, prompt="the meal was ", truncate_dim=5, normalize_embeddings=True),
        atol=1e-4,
    )
    np.testing.assert_allclose(ours.sentence_similarity(TEXTS[0], TEXTS[1:]), expected[1:] @ expected[0], atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"top_k": 2}, {"function_to_apply": "none"}, {"function_to_apply": "sigmoid"}])
def test_text_classification_equals_the_pipelines(client, zoo, options):
    pipeline = transformers.pipeline("text-classification", str(zoo / "bert"), device="cpu")
    expected = pipeline(TEXTS[0], **{"top_k": None} | options)
    assert [(x.label, x.score) for x in client("bert").text_classification(TEXTS[0], **options)] == pairs(expected)


def test_entities_answers_and_images(client, server):
    (native,) = server.predict("tagger", TEXTS[2])
    entities = client("tagger").token_classification(TEXTS[2], aggregation_strategy="first")
    assert native
    assert [(x.entity_group, x.word, x.start, x.end) for x in entities] == [
        (x["label"], x["word"], x["start"], x["end"]) for x in native
    ]
    others = client("tagger").token_classification(TEXTS[2], ignore_labels=["O", native[0]["label"]])
    assert [x.word for x in others] == [x["word"] for x in native if x["label"] != native[0]["label"]]

    asked = {"question": "the dog", "context": TEXTS[2]}
    (best,) = server.predict("answerer", asked)
    answer = client("answerer").question_answering(**asked)
    assert (answer.answer, answer.start, answer.score) == (best["answer"], best["start"], pytest.approx(best["score"]))
    scores = {x.answer: x.score for x in client("answerer").question_answering(**asked, top_k=3)}
    assert (len(scores), list(scores.values())) == (3, sorted(scores.values(), reverse=True))

    photo = saved(picture((60, 40), 0))
    (ranking,) = server.http.post("/predict/resnet", content=photo).json()["predictions"]
    for top_k in (None, 2):  # the file itself, and then base64
        found = client("resnet").image_classification(photo, top_k=top_k)
        assert [(x.label, x.score) for x in found] == pairs(ranking[:top_k])


def test_an_option_that_would_change_the_answer_is_never_ignored(client):
    with pytest.raises(HfHubHTTPError, match='only "first"'):
        client("tagger").token_classification("a dog", aggregation_strategy="simple")
    with pytest.raises(HfHubHTTPError, match="handle_impossible_answer"):
        client("answerer").question_answering("a", "a dog", handle_impossible_answer=True)
    with pytest.raises(HfHubHTTPError, match="truncate is false"):
        client("embedder").feature_extraction(LONG, truncate=False)
    with pytest.raises(HfHubHTTPError, match="only on the right"):
        client("embedder").feature_extraction(LONG, truncation_direction="left")
    assert client("embedder").feature_extraction("a dog", truncate=False, truncation_direction="left").shape == (1, 12)


def test_teis_predict_reads_two_strings_as_a_pair(server):
    def predict(inputs):
        return server.http.post("/hf/bert/predict", json={"inputs": inputs}).json()

    one, pair = server.predict("bert", ["good", {"text": "good", "text_pair": "bad"}])
    assert [pairs(predict(each)) for each in ("good", ["good", "bad"])] == [
        [tuple(x.values()) for x in each] for each in (one, pair)
    ]
    assert [x["score"] for x in predict([["good"], ["good", "bad"]])[1]] == pytest.approx([x["score"] for x in pair])


@pytest.mark.parametrize("raw", [False, True])
def test_rerank_equals_sentence_transformers(server, zoo, raw):
    options = {"activation_fn": lambda logits: logits} if raw else {}
    expected = CrossEncoder(str(zoo / "ranker"), device="cpu", max_length=48).rank("the dog", TEXTS, **options)
    body = {"query": "the dog", "texts": TEXTS, "raw_scores": raw, "return_text": True}
    for path in ("/hf/ranker/rerank", "/hf/ranker"):
        assert server.http.post(path, json=body).json() == [
            {"index": x["corpus_id"], "score": pytest.approx(x["score"], abs=1e-4), "text": TEXTS[x["corpus_id"]]}
            for x in expected
        ]


def test_tokenize_gives_offsets_in_bytes(server, zoo):
    text = "é the dog"
    (tokens,) = server.http.post("/hf/bert/tokenize", json={"inputs": text}).json()
    assert [x["id"] for x in tokens] == transformers.AutoTokenizer.from_pretrained(zoo / "bert")(text)["input_ids"]
    assert [tuple(x.values())[1:] for x in tokens[:3]] == [
        ("[CLS]", True, None, None),
        ("é", False, 0, 2),
        ("the", False, 3, 6),
    ]


def test_info_and_the_header_for_cut_texts(server):
    def info(model):
        return server.http.get(f"/hf/{model}/info").json()

    assert (info("embedder")["model_type"], info("embedder")["max_input_length"]) == (
        {"embedding": {"pooling": "cls+max+mean+weightedmean+lasttoken"}},
        24,
    )
    assert info("bert")["model_type"]["classifier"]["id2label"] == {"0": "no", "1": "maybe", "2": "yes"}
    assert list(info("ranker")["model_type"]) == ["reranker"]
    assert server.http.post("/embed", json={"inputs": ["a", LONG]}).headers["x-truncated"] == "1"


@pytest.mark.parametrize(
    ("path", "body", "status", "kind", "cause"),
    [
        ("/embed", {"inputs": ""}, 400, "Empty", "empty"),
        ("/embed", {"inputs": []}, 400, "Empty", "no inputs"),
        ("/embed", {"inputs": [1, 2]}, 422, "Validation", "token ids"),
        ("/embed", {"inputs": ["a"] * 2049}, 422, "Validation", "max_inputs"),
        ("/embed", {"inputs": "a", "version": "v9"}, 404, "Validation", "no version"),
        ("/embed_sparse", {"inputs": "a"}, 424, "Backend", "sparse"),
        ("/hf/bert/embed", {"inputs": "a"}, 424, "Backend", "not an embedding model"),
        ("/hf/resnet/tokenize", {"inputs": "a"}, 424, "Backend", "takes no text"),
        ("/hf/bert/predict", {"inputs": ["a", "b", "c"]}, 422, "Validation", "batch"),
        ("/hf/embedder", {"inputs": "a", "parameters": {"candidate_labels": ["b"]}}, 422, "Validation", "candidate"),
        ("/hf/absent", {"inputs": "a"}, 404, "Validation", "no model"),
        ("/rerank", {"query": "a", "texts": ["b"]}, 422, "Validation", "several models fit"),
        ("/", {"inputs": "a"}, 422, "Validation", "/hf/"),
    ],
)
def test_errors_have_teis_shape(server, path, body, status, kind, cause):
    response = server.http.post(path, json=body)
    assert (response.status_code, response.json()["error_type"]) == (status, kind)
    assert cause in response.json()["error"]


def test_a_lone_model_is_at_the_root_behind_the_key(server, zoo, cache):
    with serving(zoo, "--model", "bert", "--api-key", "sesame", cache=cache) as lone:
        assert [lone.http.get(path).status_code for path in ("/health", "/ping", "/", "/info")] == [200, 200, 200, 401]
        for path in ("/", "/tokenize", "/hf/bert", "/predictions/bert", "/v1/audio/transcriptions"):
            assert lone.http.post(path, json={"inputs": "a"}).status_code == 401
        flat = lone.http.post("/", json={"inputs": "good"}, headers={"Authorization": "Bearer sesame"}).json()
        assert [
            (x.label, x.score) for x in InferenceClient(lone.url, token="sesame").text_classification("good")
        ] == pairs(flat)


@pytest.mark.slow
def test_llama_index(server, embedder):
    program = """
        from llama_index.embeddings.text_embeddings_inference import TextEmbeddingsInference
        model = TextEmbeddingsInference(model_name="embedder", base_url=given["url"])
        answer = [*model.get_text_embedding_batch(given["texts"]), model.get_query_embedding(given["texts"][0])]
    """
    expected = embedder.encode([*TEXTS, TEXTS[0]], normalize_embeddings=True)
    np.testing.assert_allclose(run_client(program, url=server.url, texts=TEXTS), expected, atol=1e-4)
