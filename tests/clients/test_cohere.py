import base64

import cohere
import numpy as np
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.util import quantize_embeddings

from tests.support.tiny import TEXTS

DOCUMENTS = [*TEXTS, "good " * 99]


def connect(server, kind=cohere.ClientV2):
    return kind(api_key="unused", base_url=server.url, httpx_client=server.http)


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


def embed(server, **options):
    return connect(server).embed(**{"model": "embedder", "texts": TEXTS, "input_type": "search_document"} | options)


@pytest.fixture(scope="module")
def embedder(zoo):
    return SentenceTransformer(str(zoo / "embedder"))


@pytest.mark.parametrize(
    ("input_type", "method"),
    [("search_query", "encode_query"), ("search_document", "encode_document"), ("clustering", "encode")],
)
def test_each_input_type_embeds_as_sentence_transformers(server, embedder, input_type, method):
    vectors = embed(server, input_type=input_type).embeddings.float_
    np.testing.assert_allclose(vectors, getattr(embedder, method)(TEXTS), atol=1e-5)


def test_every_embedding_type(server):
    answer = embed(server, embedding_types=["float", "int8", "uint8", "binary", "ubinary", "base64"]).embeddings
    vectors = np.array(answer.float_, np.float32)
    np.testing.assert_array_equal([np.frombuffer(base64.b64decode(each), "<f4") for each in answer.base64], vectors)
    np.testing.assert_allclose(answer.int8, vectors * 127, atol=0.5)
    np.testing.assert_array_equal(answer.uint8, np.array(answer.int8) + 128)
    for name in ("binary", "ubinary"):
        expected = quantize_embeddings(np.pad(vectors, ((0, 0), (0, 4))), name)  # to whole bytes
        np.testing.assert_array_equal(getattr(answer, name), expected)


def test_an_int8_vector_does_not_depend_on_the_other_texts(server):
    together = embed(server, embedding_types=["int8"]).embeddings.int8
    assert together == [embed(server, texts=[text], embedding_types=["int8"]).embeddings.int8[0] for text in TEXTS]


def test_output_dimension(server, embedder):
    expected = embedder.encode_document(TEXTS, truncate_dim=8, normalize_embeddings=True)
    np.testing.assert_allclose(embed(server, output_dimension=8).embeddings.float_, expected, atol=1e-5)


def test_embedding_reports_its_tokens_and_what_it_cut(server):
    meta = embed(server, texts=["the dog", "good " * 99], truncate="END").meta
    assert (meta.billed_units.input_tokens, meta.warnings) == (4 + 24, ["text was cut to fit, at: [1]"])


def test_the_first_version_of_embed(server):
    client = connect(server, cohere.Client)
    asked = {"model": "embedder", "texts": TEXTS, "input_type": "search_document", "batching": False}
    expected = embed(server).embeddings.float_
    np.testing.assert_allclose(client.embed(**asked).embeddings, expected, atol=1e-5)
    np.testing.assert_allclose(client.embed(**asked, embedding_types=["float"]).embeddings.float_, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model": "ranker"}, "not an embedding model"),
        ({"model": "hooked", "truncate": "END"}, "hooks.py"),
        ({"input_type": "image"}, "search_query"),
        ({"embedding_types": ["int4"]}, "ubinary"),
        ({"images": ["data:image/png;base64,"]}, "images: ortserve does not support"),
        ({"output_dimension": 13}, "output_dimension: the model 'embedder' has only 12"),
        ({"texts": ["a", 3]}, "[1]: expected a string"),
        ({"truncate": "START"}, "only on the right"),
    ],
)
def test_what_embed_refuses(server, options, cause):
    with pytest.raises(cohere.BadRequestError) as raised:
        embed(server, **options)
    assert cause in raised.value.body["message"]
