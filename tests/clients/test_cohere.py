import cohere
import pytest
from sentence_transformers import CrossEncoder

from tests.support.tiny import TEXTS

DOCUMENTS = [*TEXTS, "good " * 99]


def connect(server, kind=cohere.ClientV2):
    return kind(api_key="unused", base_url=server.url)


@pytest.mark.parametrize("kind", [cohere.Client, cohere.ClientV2])
def test_scores_and_order_are_sentence_transformers(server, zoo, kind):
    expected = CrossEncoder(str(zoo / "ranker"), device="cpu", max_length=48).rank("the dog", DOCUMENTS)
    answer = connect(server, kind).rerank(model="ranker", query="the dog", documents=DOCUMENTS)
    assert [(each.index, each.relevance_score) for each in answer.results] == [
        (each["corpus_id"], pytest.approx(float(each["score"]), abs=1e-5)) for each in expected
    ]
    assert answer.meta.warnings == [f"query or document was cut to fit, at: [{len(TEXTS)}]"]


def test_top_n_and_documents_as_objects(server):
    client, documents = connect(server, cohere.Client), [{"text": text, "id": text[:3]} for text in TEXTS]
    best = client.rerank(model="ranker", query="a", documents=TEXTS).results[:2]
    results = client.rerank(model="ranker", query="a", documents=documents, top_n=2, return_documents=True).results
    assert [each.document.text for each in results] == [TEXTS[each.index] for each in best]


def test_a_version_is_named_and_can_be_pinned(server):
    def rerank(version):
        options = {"additional_body_parameters": {"version": version}}
        return connect(server).rerank(model="ranker", query="a", documents=["b"], request_options=options)

    version = server.status("ranker")["version"]
    assert rerank(version).version == version
    with pytest.raises(cohere.NotFoundError, match="no version"):
        rerank("v9")


def test_max_tokens_per_doc(server):
    documents = ["the dog was good", "the dog"]
    results = connect(server).rerank(model="ranker", query="a", documents=documents, max_tokens_per_doc=2).results
    assert results[0].relevance_score == pytest.approx(results[1].relevance_score, abs=1e-6)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"model": "bert"}, cohere.BadRequestError, "not a cross-encoder"),
        ({"model": "rerank-v3.5"}, cohere.NotFoundError, "ranker"),
        ({"documents": []}, cohere.BadRequestError, "documents"),
        ({"documents": ["a", 3]}, cohere.BadRequestError, "documents[1]"),
    ],
)
def test_errors_have_coheres_shape(server, options, error, cause):
    with pytest.raises(error) as raised:
        connect(server).rerank(**{"model": "ranker", "query": "a", "documents": ["b"]} | options)
    assert cause in raised.value.body["message"]
