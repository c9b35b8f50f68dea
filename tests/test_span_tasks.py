"""Question answering and token classification."""

import pytest
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.references import answer_in_pytorch, entities_by_transformers
from tests.support.server import error_of
from tests.support.tiny import WORDS

words = st.sampled_from([*WORDS, "Café", "🙂", "zebra", "naïve,", "東京"])


@pytest.fixture(scope="module")
def answerer(zoo):
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(zoo / "answerer")
    return model, transformers.AutoTokenizer.from_pretrained(zoo / "answerer")


@pytest.fixture(scope="module")
def tagger(zoo):
    return transformers.pipeline(
        "token-classification", str(zoo / "tagger"), aggregation_strategy="first", device="cpu"
    )


@settings(max_examples=25)
@given(
    question=st.lists(words, min_size=1, max_size=6),
    random=st.randoms(use_true_random=True),
    length=st.integers(1, 900),
)
def test_answers_equal_pytorchs_in_one_window_or_many(server, answerer, question, random, length):
    asked = {"question": " ".join(question), "context": " ".join(random.choices([*WORDS, "Café", "🙂"], k=length))}
    response = server.post("answerer", [asked, {"question": "a", "context": "dog"}]).json()
    assert response["predictions"][0] == answer_in_pytorch(*answerer, **asked)
    assert response["predictions"][1] == {"answer": "dog", "score": 1, "start": 0, "end": 3}
    assert response["truncated"] == []


def test_a_question_that_leaves_no_room_is_cut_and_reported(server):
    assert server.post("answerer", {"question": "a " * 400, "context": "the dog"}).json()["truncated"] == [0]


@pytest.mark.parametrize(
    "value", ["dog", {"question": "a"}, {"question": "a", "context": " "}, {"question": 1, "context": "a"}]
)
def test_a_malformed_question_is_named(server, value):
    assert "inputs[0]" in error_of(server.post("answerer", value), 422)


@settings(max_examples=60)
@given(st.lists(st.lists(words, max_size=7).map(" ".join), min_size=1, max_size=4))
@example(["🙂 🙂 Café zebra  the\ndog", ""])
def test_entities_equal_transformers_first_aggregation(server, tagger, texts):
    assert server.predict("tagger", texts) == [entities_by_transformers(tagger, text) for text in texts]


def test_a_combining_accent_stays_with_its_word(server):
    text = "the cafe\u0301 was a cafe\u0301 and a cafe\u0301"
    entities = server.predict("tagger", text)[0]
    assert any("caf" in each["word"] for each in entities)
    assert not any(each["word"].endswith("cafe") for each in entities)


@pytest.mark.parametrize("model", ["answerer", "tagger"])
def test_they_run_padded_on_onnx_runtime(server, model):
    status = server.status(model)
    assert status["execution"]["nodes"]["cpu"] > 0
    assert status["verification"]["padding"]
