"""Queries and documents, and texts that are too long, on the shared server."""

import numpy as np
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer

import ortserve
from tests.support.server import error_of
from tests.support.tiny import TEXTS, WORDS

LONG = "good " * 60
RERANK_ROUTES = ("/v1/rerank", "/v2/rerank", "/hf/ranker/rerank")


@pytest.mark.parametrize("side", ["query", "document"])
@pytest.mark.parametrize("prompt", [{}, {"prompt_name": "query"}])
def test_input_type_embeds_as_sentence_transformers(server, zoo, side, prompt):
    expected = getattr(SentenceTransformer(str(zoo / "embedder")), f"encode_{side}")(TEXTS, **prompt)
    np.testing.assert_allclose(server.predict("embedder", TEXTS, input_type=side, **prompt), expected, atol=1e-5)
    vectors = server.http.post("/embed", json={"inputs": TEXTS[:3], "input_type": side, **prompt}).json()
    np.testing.assert_allclose(vectors, expected[:3], atol=1e-5)


@pytest.mark.parametrize(
    ("model", "side", "cause"), [("embedder", "passage", "'query' or 'document'"), ("bert", "query", "not permitted")]
)
def test_an_input_type_that_means_nothing_is_refused(server, model, side, cause):
    assert cause in error_of(server.post(model, "a", input_type=side), 422)


@pytest.mark.parametrize(
    ("model", "fitting", "long"),
    [
        ("embedder", "a", LONG),
        ("bert", "a", {"text": "a", "text_pair": LONG}),
        ("answerer", {"question": "a", "context": LONG * 9}, {"question": LONG * 9, "context": "a"}),
    ],
    ids=["a text", "a pair", "a question"],
)
def test_truncate_false_refuses_only_what_would_be_cut(server, model, fitting, long):
    assert server.post(model, [fitting], truncate=False).json()["truncated"] == []
    message = error_of(server.post(model, [fitting, long], truncate=False), 422)
    assert message.startswith("inputs[1]: ")
    assert "truncate is false" in message


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/embeddings", {"model": "embedder", "input": LONG, "truncate": False}),
        ("/v2/embed", {"model": "embedder", "texts": [LONG], "input_type": "search_query", "truncate": "NONE"}),
        ("/v2/rerank", {"model": "ranker", "query": "a", "documents": [LONG], "truncate": False}),
        ("/hf/ranker/rerank", {"query": "a", "texts": [LONG * 2], "truncate": False, "max_chunks_per_doc": 2}),
    ],
)
def test_truncate_false_on_other_protocols(server, path, body):
    response = server.http.post(path, json=body)
    assert response.status_code == 422
    assert "truncate is false" in response.text


@pytest.mark.usefixtures("own_cache", "server")
def test_load_says_when_it_cuts_a_text_unless_the_call_has_chosen(zoo, logged_warnings):
    with ortserve.load(zoo / "embedder") as model:
        model.predict("a")
        model.predict(LONG, truncate=True)
        with pytest.raises(ortserve.OrtserveError, match=r"inputs\[500\]: .*truncate is false"):
            model.predict(["a"] * 500 + [LONG], truncate=False)
        assert not logged_warnings()
        model.predict(["a"] * 500 + [LONG])
    assert "1 of 501 inputs were cut to fit the model, at [500]" in logged_warnings()


def rerank(server, query, document, path="/v2/rerank", **fields):
    """The score, and whether anything was cut."""
    texts = {"texts": [document]} if path.startswith("/hf") else {"documents": [document], "model": "ranker"}
    response = server.http.post(path, json={"query": query} | texts | fields)
    assert response.status_code == 200, response.text
    if "texts" in texts:
        return response.json()[0]["score"], "x-truncated" in response.headers
    return response.json()["results"][0]["relevance_score"], bool(response.json()["meta"]["warnings"])


@pytest.fixture(scope="module")
def best_window(zoo):
    reference = CrossEncoder(str(zoo / "ranker"), device="cpu", max_length=48)

    def score(query, words, size, starts):
        scores = reference.predict([(query, " ".join(words[start : start + size])) for start in starts])
        return pytest.approx(float(scores.max()), abs=1e-5)

    return score


@pytest.mark.parametrize("path", RERANK_ROUTES)
@pytest.mark.parametrize("chunks", [1, 2, 4, 1000])
def test_a_long_document_gets_the_score_of_its_best_window(server, best_window, path, chunks):
    """Beside 3 special tokens, 5 of the prompt and 2 of the query, a window has 38 words, of which 29 are new."""
    words = list(np.random.default_rng(1).choice(WORDS, 125))
    score, is_cut = rerank(server, "the dog", " ".join(words), path, max_chunks_per_doc=chunks)
    assert score == best_window("the dog", words, 38, [0, 29, 58, 87][:chunks])
    assert is_cut == (chunks < 4)


def test_a_long_query_leaves_half_of_each_window_to_the_document(server, best_window):
    words = WORDS * 2
    score, is_cut = rerank(server, LONG, " ".join(words), max_chunks_per_doc=9)
    assert (score, is_cut) == (best_window("good " * 17, words, 23, [0, 18]), True)


@pytest.mark.parametrize(("query", "document"), [("a", "the dog"), ("a", ""), ("", ""), ("good " * 35, "a dog")])
def test_chunks_change_nothing_for_a_pair_that_fits(server, query, document):
    assert rerank(server, query, document, max_chunks_per_doc=5) == pytest.approx(rerank(server, query, document))


def test_max_tokens_per_doc_limits_all_the_windows_together(server, best_window):
    score, is_cut = rerank(server, "the dog", " ".join(WORDS * 9), max_chunks_per_doc=9, max_tokens_per_doc=50)
    assert (score, is_cut) == (best_window("the dog", (WORDS * 9)[:50], 38, [0, 29]), True)
