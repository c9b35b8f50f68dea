import numpy as np
import openai
import pytest
import transformers

from tests.support import tiny
from tests.support.server import serving
from tests.support.tiny import TEXTS


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as connected:
        yield connected


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float", "user": "someone"}])
def test_embeddings_equal_the_native_ones(client, server, options):
    answer = client.embeddings.create(model="embedder", input=TEXTS, **options)
    assert [each.index for each in answer.data] == list(range(len(TEXTS)))
    np.testing.assert_allclose([each.embedding for each in answer.data], server.predict("embedder", TEXTS), atol=1e-5)


@pytest.mark.slow
def test_every_vector_has_length_one(tmp_path, cache):
    folder = tiny.write_model(
        tiny.save_text_model(tmp_path / "m", transformers.BertModel, num_hidden_layers=1), "source: .\ntask: embedding"
    )
    with serving(folder, "--provider", "cpu", prepared=True, cache=cache) as server:
        (native,) = server.predict("m", "the dog")
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
            answer = client.embeddings.create(model="m", input="the dog")
        assert "saved without pooling settings" in server.status("m")["warnings"][0]
    assert np.linalg.norm(native) > 2
    np.testing.assert_allclose(answer.data[0].embedding, native / np.linalg.norm(native), atol=1e-6)


@pytest.mark.parametrize("side", ["query", "document"])
def test_input_type(client, server, side):
    answer = client.embeddings.create(model="embedder", input="a dog", extra_body={"input_type": side})
    np.testing.assert_allclose([answer.data[0].embedding], server.predict("embedder", "a dog", input_type=side), 1e-4)


def test_usage_counts_the_tokens_that_ran(client):
    usage = client.embeddings.create(model="embedder", input=["the dog", "good " * 99]).usage
    assert usage.prompt_tokens == usage.total_tokens == len("[CLS] it is the dog [SEP]".split()) + 24  # noqa: SIM905


def test_dimensions_cut_and_normalise(client, server):
    start = np.array(server.predict("embedder", "the dog")[0][:5])
    vector = client.embeddings.create(model="embedder", input="the dog", dimensions=5).data[0].embedding
    np.testing.assert_allclose(vector, start / np.linalg.norm(start), atol=1e-5)


def test_a_version_is_named_and_can_be_pinned(client, server):
    version = server.status("embedder")["version"]
    for place in ("extra_body", "extra_query"):
        assert client.embeddings.create(model="embedder", input="a", **{place: {"version": version}}).version == version
        with pytest.raises(openai.NotFoundError, match="no version 'v9'"):
            client.embeddings.create(model="embedder", input="a", **{place: {"version": "v9"}})


def test_models(client):
    assert "embedder" in [model.id for model in client.models.list()]
    assert client.models.retrieve("embedder").object == "model"


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"input": [1, 2]}, openai.BadRequestError, "check_embedding_ctx_length=False"),
        ({"input": [[1, 2]]}, openai.BadRequestError, "check_embedding_ctx_length=False"),
        ({"input": []}, openai.BadRequestError, "empty"),
        ({"dimensions": 13}, openai.BadRequestError, "only 12"),
        ({"model": "bert"}, openai.BadRequestError, "not an embedding model"),
        ({"model": "text-embedding-3-small"}, openai.NotFoundError, "embedder"),
    ],
)
def test_errors_have_openais_shape(client, options, error, cause):
    with pytest.raises(error) as raised:
        client.embeddings.create(**{"model": "embedder", "input": "dog"} | options)
    assert cause in raised.value.body["message"]
    assert raised.value.type == "invalid_request_error"
