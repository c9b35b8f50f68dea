import pytest
import transformers
from huggingface_hub import InferenceClient

from tests.support import tiny
from tests.support.references import as_ours
from tests.support.server import error_of, serving

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save_text_model(tmp_path_factory.mktemp("masked"), transformers.BertForMaskedLM, num_hidden_layers=1)


@pytest.fixture(scope="module")
def filler(folder, cache):
    with serving(folder, "--name", "filler", "--provider", "cpu", prepared=True, cache=cache) as running:
        yield running


def test_one_mask_or_several_equal_the_pipelines(filler, folder):
    texts = ["the [MASK] was good, it is not bad!", "[MASK]", "a [MASK] and a [MASK] .", "Zebra [MASK] 🙂"]
    expected = transformers.pipeline("fill-mask", str(folder), device="cpu")(texts, top_k=3)
    assert filler.predict("filler", texts, top_k=3) == as_ours(expected)
    status = filler.status("filler")
    assert (status["execution"]["nodes"]["cpu"] > 0, status["verification"]["padding"]) == (True, True)


@pytest.mark.parametrize("options", [{}, {"top_k": 2}, {"targets": ["dog", "Cat", "dog"]}])
def test_inference_client_gets_the_pipelines_answer(filler, folder, options):
    expected = transformers.pipeline("fill-mask", str(folder), device="cpu")("the [MASK] was good", **options)
    found = InferenceClient(f"{filler.url}/hf/filler", token="unused").fill_mask("the [MASK] was good", **options)
    assert [(x.token, x.token_str, x.sequence, x.score) for x in found] == [
        (x["token"], x["token_str"], x["sequence"], pytest.approx(x["score"], abs=1e-5)) for x in expected
    ]


def test_a_mask_that_is_missing_or_would_be_cut_off_is_named(filler):
    assert "write [MASK]" in error_of(filler.post("filler", "the <mask>"), 422)
    assert "beyond the model's 48 tokens" in error_of(filler.post("filler", "[MASK] " + "a " * 50 + "[MASK]"), 422)
    assert filler.post("filler", "[MASK] " + "a " * 50).json()["truncated"] == [0]
