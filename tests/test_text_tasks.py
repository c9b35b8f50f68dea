from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.server import error_of
from tests.support.tiny import TEXTS, WORDS

LIMITS = {"bert": 48, "roberta": 46, "gpt2": 48}  # RoBERTa's positions start after the padding index


@pytest.fixture(scope="module")
def reference(zoo):
    pipelines = {name: transformers.pipeline("text-classification", str(zoo / name), device="cpu") for name in LIMITS}
    return lambda name, text: pipelines[name]([text], top_k=None, truncation=True, max_length=LIMITS[name])[0]


def assert_same_scores(actual, expected):
    assert [each["score"] for each in actual] == sorted((each["score"] for each in actual), reverse=True)
    scores = {each["label"]: each["score"] for each in actual}
    assert scores == pytest.approx({each["label"]: each["score"] for each in expected}, abs=1e-4)


@pytest.mark.parametrize("model", LIMITS)
def test_softmax_sigmoid_and_raw_scores_equal_the_pipelines(server, reference, model):
    texts = [text for text in TEXTS if text or model != "gpt2"]
    for text, prediction in zip(texts, server.predict(model, texts), strict=True):
        assert_same_scores(prediction, reference(model, text))
    execution = server.status(model)["execution"]
    assert execution["nodes"][execution["provider"]] > 0


@pytest.mark.openvino
def test_the_provider_in_model_yaml_is_used(server):
    assert server.status("roberta")["execution"]["provider"] == "openvino"


texts = st.lists(st.sampled_from(WORDS), min_size=1, max_size=70).map(" ".join)


@settings(max_examples=60)
@given(model=st.sampled_from(["bert", "roberta"]), text=texts, pair=texts)
def test_pairs_of_any_length_are_cut_as_transformers_cuts_them(server, reference, model, text, pair):
    answer = server.post(model, {"text": text, "text_pair": pair}).json()
    assert_same_scores(answer["predictions"][0], reference(model, {"text": text, "text_pair": pair}))
    assert answer["truncated"] == ([0] if len(f"{text} {pair}".split()) + 3 > LIMITS[model] else [])


@pytest.mark.parametrize(("model", "fitting"), [("bert", 46), ("roberta", 44), ("gpt2", 48)])
def test_only_text_over_the_real_limit_is_reported_as_cut(server, reference, model, fitting):
    inputs = ["good " * fitting, "bad " + "good " * fitting, "dog", "cat " * 50_000]
    answer = server.post(model, inputs).json()
    assert answer["truncated"] == [1, 3]
    for text, prediction in zip(inputs, answer["predictions"], strict=True):
        assert_same_scores(prediction, reference(model, text))


def test_concurrent_callers_are_batched_and_each_gets_its_own_answer(server, reference):
    random = np.random.default_rng(0)
    requests = [[" ".join(random.choice(WORDS, random.integers(1, 30))) for _ in range(20)] for _ in range(16)]
    batches = server.metric("ortserve_batch_size_count", model="bert")
    padding = server.metric("ortserve_padding_tokens_total", model="bert")
    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(lambda inputs: server.predict("bert", inputs), requests))
    for inputs, predictions in zip(requests, answers, strict=True):
        for text, prediction in zip(inputs, predictions, strict=True):
            assert_same_scores(prediction, reference("bert", text))
    assert server.metric("ortserve_batch_size_count", model="bert") - batches < 16 * 20
    assert server.metric("ortserve_padding_tokens_total", model="bert") > padding


def test_a_model_without_a_pad_token_runs_alone_and_says_so(server):
    verification = server.status("gpt2")["verification"]
    assert (verification["batching"], verification["padding"]) == (False, False)
    assert "one at a time" in verification["note"]
    assert "inputs[1]: the text is empty" in error_of(server.post("gpt2", ["dog", ""]), 422)


def test_embeddings_equal_sentence_transformers(server, zoo):
    from sentence_transformers import SentenceTransformer

    inputs = [*TEXTS, "good " * 30]
    answer = server.post("embedder", inputs).json()
    np.testing.assert_allclose(
        answer["predictions"], SentenceTransformer(str(zoo / "embedder")).encode(inputs), atol=1e-5
    )
    assert answer["truncated"] == [len(TEXTS)]
    assert server.status("embedder")["verification"]["padding"]


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        ("unsupported", "models.LSTM is not supported"),
        ("headless", "no weights for classifier"),
        ("remote", "trust_remote_code"),
    ],
)
def test_models_that_would_answer_wrongly_or_run_code_refuse_to_load(server, zoo, model, reason):
    status = server.status(model)
    assert status["state"] == "failed"
    assert reason in status["error"]
    assert reason in server.log
    assert "failed to load" in error_of(server.post(model, "dog"), 503)
    assert not (zoo / ".code-ran").exists()


@pytest.mark.parametrize("value", [3, None, ["nested"], {"txt": "a"}, {"text": "a", "text_pair": 1}])
def test_an_input_of_the_wrong_type_is_named(server, value):
    assert error_of(server.post("bert", ["fine", value]), 422).startswith("inputs[1]: ")


def test_a_lone_surrogate_blank_text_and_a_very_long_one(server):
    cut_emoji = server.http.post("/predict/bert", content=rb'{"inputs": "good \ud83d"}').json()["predictions"]
    assert cut_emoji == server.predict("bert", "good \ufffd")
    assert server.predict("bert", " \t\n") == server.predict("bert", "")
    answer = server.post("bert", "good " * 40_000).json()
    assert (answer["predictions"], answer["truncated"]) == (server.predict("bert", "good " * 46), [0])
