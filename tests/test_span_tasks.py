"""Question answering and token classification."""

import numpy as np
import pytest
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ortserve.bundle.folder import Bundle
from ortserve.bundle.manifest import MAIN_GRAPH, GraphSpec, InputSpec, Interface
from ortserve.tasks import load_task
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
    assert response["predictions"][1] == answer_in_pytorch(*answerer, "a", "dog")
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


def predict_with_fixed_logits(folder, task, vocabulary, value, logits, **settings):
    """`logits` gives the model's outputs for the tokens of a row."""
    tokens = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *vocabulary]
    tokenizer = transformers.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    graph = GraphSpec(inputs=(InputSpec(name="input_ids", dtype="int64", shape=(-1,), length_axis=0),))
    task = load_task(Interface(task=task, graphs={MAIN_GRAPH: graph}, settings=settings), folder)
    encoded = task.encode(value, task.parameters())
    outputs = [logits([tokens[index] for index in row["input_ids"]]) for row in encoded.rows]
    return task.decode(outputs, encoded, task.parameters())


@pytest.mark.parametrize(
    ("context", "answer", "score"),
    [
        (
            "It rained in London. " + "Nothing else of note happened. " * 100 + "It is in Paris, France.",
            "Paris",
            0.4976,
        ),
        ("It rained in London.", "London", 0.0000448),
        ("It is Parisian.", "Parisian", 0.9074),
    ],
    ids=["a later window", "no answer", "a whole word"],
)
def test_a_window_that_points_at_cls_scores_low(tmp_path, context, answer, score):
    fixed = {"[CLS]": 5, "paris": 8, "france": 7, "london": 0, "##ian": -10}

    def logits(tokens):
        return dict.fromkeys(("start_logits", "end_logits"), np.array([fixed.get(each, -10) for each in tokens], "f"))

    asked = {"question": "Where is it?", "context": context}
    found = predict_with_fixed_logits(
        tmp_path, "question-answering", list(fixed)[1:], asked, logits, max_length=384, cls_id=2
    )
    assert (found["answer"], found["score"]) == (answer, pytest.approx(score, rel=0.01))


@given(st.lists(st.sampled_from(["dog", "the", "dogs", "big dog"]), max_size=80), st.integers(18, 40))
def test_windows_find_every_entity_once_with_its_context(tmp_path_factory, pieces, max_length):
    def logits(tokens):  # "dog" continues an entity only if it can see the "big" before it
        labels = [
            1 if each == "big" else (2 if before == "big" else 1) if each == "dog" else 0
            for before, each in zip(["", *tokens], tokens, strict=False)
        ]
        return {"logits": np.eye(3, dtype="f")[labels] * 20}

    settings = {"max_length": max_length, "labels": ["O", "B-PET", "I-PET"], "activation": "softmax"}
    folder, vocabulary = tmp_path_factory.mktemp("tagger"), ["dog", "the", "big", "##s"]
    entities = predict_with_fixed_logits(
        folder, "token-classification", vocabulary, " ".join(pieces), logits, **settings
    )
    assert [each["word"] for each in entities] == [piece for piece in pieces if piece != "the"]


def test_an_answer_that_two_windows_hold_gets_the_better_score(server, zoo, cache):
    bundle = Bundle(cache / "bundles" / server.status("answerer")["version"])
    task = load_task(bundle.manifest, bundle.folder)
    encoded = task.encode({"question": "a", "context": "the " * 300 + "dog " + "the " * 150}, task.parameters())
    dog, outputs = task.encoder.tokenizer.token_to_id("dog"), []
    for row, certainty in zip(encoded.rows, (8, 20), strict=True):
        logits = np.float32(certainty) * (row["input_ids"] == dog)
        assert logits.any()
        outputs.append({"start_logits": logits, "end_logits": logits})
    answer = task.decode(outputs, encoded, task.parameters())
    assert (answer["answer"], answer["score"]) == ("dog", pytest.approx(1, abs=1e-4))
