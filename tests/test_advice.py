"""A refusal names its true cause, and its advice works for that source."""

import warnings

import pytest
import torch
import transformers
from torch import nn

import ortserve
from tests.support import media, saved, tiny

pytestmark = pytest.mark.usefixtures("own_cache")

CONFIG = "source: model.py:build\ninputs: {x: {shape: [4]}}\n"
ROW = [1.0, -2.0, 3.0, 0.5]


class Attention(nn.Module):
    def forward(self, x):
        heads = x.reshape(-1, 1, 2, 2)
        return nn.functional.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.5 * self.training).flatten(1)


def exported(model, file):
    program = torch.export.export(model, (torch.ones(3, 4),), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    torch.export.save(program, file)
    return file


def with_forward(folder, expression):
    code = f"import torch\nclass build(torch.nn.Module):\n    def forward(self, x):\n        return {expression}"
    return tiny.write_model(folder, CONFIG, model=code)


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.BatchNorm1d(4), nn.RReLU(), Attention()], ids=lambda x: str(x)[:7])
@pytest.mark.parametrize("provider", ["cpu", "torch"])
def test_a_program_in_training_mode_is_refused(tmp_path, layer, provider):
    message = saved.refusal(exported(layer.train(), tmp_path / "m.pt2"), provider=provider)
    assert "exported in training mode" in message
    assert "model.eval()" in message
    assert "provider" not in message


def test_a_program_that_training_mode_does_not_change_is_served(tmp_path):
    norms = nn.Unflatten(1, (2, 2)), nn.InstanceNorm1d(2), nn.Flatten()
    model = nn.Sequential(nn.Dropout(0), nn.BatchNorm1d(4).eval(), *norms)
    with ortserve.load(exported(model, tmp_path / "m.pt2"), provider="torch") as served:
        assert served.predict([ROW])[0] == pytest.approx(model(torch.tensor([ROW]))[0].tolist(), abs=1e-5)


@pytest.mark.parametrize("provider", ["cpu", "torch"])
def test_a_random_forward_is_not_sent_to_pytorch(tmp_path, provider):
    message = saved.refusal(with_forward(tmp_path, "torch.nn.functional.dropout(x)"), provider=provider)
    assert "training=self.training" in message
    assert "provider" not in message


def test_a_random_graph_is_called_random(tmp_path):
    file = tiny.save_onnx(tmp_path / "m.onnx", "g (float[N, 3] x) => (float[N, 3] y) { y = RandomNormalLike(x) }")
    assert "random or stateful" in saved.refusal(file)


def test_a_branching_forward_is_served_as_advised(tmp_path):
    folder = with_forward(tmp_path, "x * 2 if x.sum() > 0 else x")
    assert "`provider: torch` serves this model" in saved.refusal(folder)
    with ortserve.load(folder, provider="torch") as model:
        assert model.predict([[1, 1, 1, 1], [-1, 0, 0, 0]]) == [[2, 2, 2, 2], [-1, 0, 0, 0]]


def test_a_function_may_return_a_torchscript_module(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        torch.jit.script(network := nn.Linear(4, 2)).save(file := tmp_path / "net.pt")
    code = f"import torch\ndef build():\n    return torch.jit.load({str(file)!r})"
    with ortserve.load(tiny.write_model(tmp_path / "m", CONFIG, model=code), provider="cpu") as model:
        assert model.predict([ROW])[0] == pytest.approx(network(torch.tensor(ROW)).tolist())


def without(folder, *names):
    for name in names:
        (folder / name).unlink(missing_ok=True)
    return folder


def detector_of_patches(folder):
    transformers.Siglip2ImageProcessorPil().save_pretrained(media.detr(folder))
    return folder


@pytest.mark.parametrize(
    "save",
    [
        detector_of_patches,
        lambda folder: without(media.backbone(folder), "preprocessor_config.json"),
        lambda folder: without(media.transcriber(folder), "vocab.json"),
        lambda folder: without(
            tiny.save_text_model(folder, transformers.BertForMaskedLM), "tokenizer.json", "tokenizer_config.json"
        ),
    ],
    ids=["detector", "backbone", "speech", "masked"],
)
@pytest.mark.slow
def test_raw_tensors_are_served_as_advised(tmp_path, save):
    folder = save(tmp_path / "m")
    assert "`task: tensor`" in saved.refusal(folder)
    with ortserve.load(folder, task="tensor", provider="torch") as model:
        assert model.version


def test_a_speech_model_whose_language_model_would_be_ignored_needs_consent(tmp_path):
    (media.transcriber(tmp_path) / "language_model").mkdir()
    assert "`ignore_language_model: true`" in saved.refusal(tmp_path)
    with ortserve.load(tmp_path, ignore_language_model=True, provider="torch") as model:
        assert model.predict(media.sound_file(media.speech(1)))[0]["text"]


@pytest.mark.slow
def test_a_text_classifier_at_chance_on_its_samples_needs_consent(tmp_path):
    folder = saved.classifier(tmp_path / "m", id2label={0: "no", 1: "yes"})
    rows = [f"{word} film,{label}" for word in tiny.WORDS for label in ("No", "Yes")]
    (samples := tmp_path / "samples.csv").write_text("\n".join(["text,label", *rows]))
    assert "50.0% of 30 labelled samples" in saved.refusal(folder, samples=samples)
    with ortserve.load(folder, samples=samples, accuracy={"allow_chance": True}, provider="torch") as model:
        assert model.predict("good")
