"""Training without PyTorch."""

import copy
import subprocess
import sys
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

from ortserve import ConversionError
from ortserve.training import Trainer, prepare
from tests.support import tiny
from tests.support.training import mlp
from tests.support.wrapping import Function, random

X, Y = random(8, 4), torch.arange(8) % 3
WEIGHTS = "float[4, 3] w = {1, 0, 2, -1, 3, 0, 0.5, 1, -2, 0, 1, 1}, float[3] b = {0.1, 0, -0.1}"


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    prepare(mlp(), folder := tmp_path_factory.mktemp("prepared"), X, Y)
    return folder


@pytest.fixture(scope="module")
def prepared_from_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("file")
    prepare(linear_file(folder), folder / "p", X, Y)
    return folder / "p"


def linear_file(folder, last="Identity(z)"):
    output = "same" if "same =" in last else "y"
    graph = f"g (float[N, 4] x) => (float[N, 3] {output}) <{WEIGHTS}> {{ z = Gemm(x, w, b)  y = {last} }}"
    return tiny.save_onnx(folder / "m.onnx", graph)


def assert_trains_like(trainer, model, optimizer, loss, batches):
    for x, y in batches:
        optimizer.zero_grad()
        (expected := loss(model(x), y)).backward()
        optimizer.step()
        assert trainer.step(x.numpy(), y.numpy(), 0.02) == pytest.approx(expected.item(), abs=1e-5)


@pytest.mark.slow
def test_a_module_trains_as_with_adamw_and_exports_its_eval_mode(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(2, 3, 2, bias=False), nn.BatchNorm1d(3), nn.ReLU(), nn.Flatten(), nn.Linear(9, 3))
    batches = [(random(size, 2, 4, seed=size), torch.arange(size) % 4 % 3) for size in (6, 3, 1, 9) * 3]
    prepare(model, tmp_path / "p", *batches[0], frozen=["4.b*"])
    model[4].bias.requires_grad_(False)
    trainer = Trainer(tmp_path / "p")
    assert_trains_like(trainer, model, torch.optim.AdamW(model.parameters(), 0.02), functional.cross_entropy, batches)
    trainer.export(tmp_path / "m.onnx")
    onnx.checker.check_model(tmp_path / "m.onnx")
    (output,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"input": random(5, 2, 4).numpy()})
    np.testing.assert_allclose(output, model.eval()(random(5, 2, 4)).detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "loss", "target", "last"),
    [
        ("cross_entropy", functional.cross_entropy, Y.masked_fill(Y == 1, -100), "Identity(z)"),
        ("cross_entropy", functional.cross_entropy, Y, "Softmax(z)"),
        ("cross_entropy", functional.cross_entropy, Y, "Softmax(z)  same = Identity(y)"),
        ("MSE", functional.mse_loss, random(8, 3), "Identity(z)"),
        ("l1", functional.l1_loss, random(8, 3), "Identity(z)"),
        ("bce_with_logits", functional.binary_cross_entropy_with_logits, (random(8, 3) > 0).float(), "Identity(z)"),
    ],
)
def test_an_onnx_file_trains_as_in_pytorch_with_each_loss(tmp_path, name, loss, target, last):
    prepare(linear_file(tmp_path, last), tmp_path / "p", X, target, loss=name, optimizer="sgd")
    trainer = Trainer(tmp_path / "p")
    w, b = (torch.tensor(trainer.state[each], requires_grad=True) for each in trainer.trainable)
    batches = [(X[:size], target[:size]) for size in (8, 1, 5, 8)]
    assert_trains_like(trainer, lambda x: x @ w + b, torch.optim.SGD([w, b], 0.02, weight_decay=0.01), loss, batches)


def test_a_convolution_in_an_onnx_file_gets_fixed_sizes(tmp_path):
    nodes = "c = Conv(x, k)  r = Relu(c)  d = Conv<pads = [1, 0]>(r, k)  y = Flatten(d)"
    graph = f"g (float[N, 1, 4] x) => (float[N, 3] y) <float[1, 1, 2] k = {{1, -2}}> {{ {nodes} }}"
    prepare(tiny.save_onnx(tmp_path / "m.onnx", graph), tmp_path / "p", X[:, None], Y)
    trainer = Trainer(tmp_path / "p")
    assert trainer.step(X[:, None], Y) > trainer.step(X[:, None], Y)
    assert trainer.predict(X[:3, None]).shape == (3, 3)
    with pytest.raises(ValueError, match=r"x.shape\[0\] == 8"):
        trainer.step(X[:3, None], Y[:3])


def test_wrong_gradients_are_refused_by_name(tmp_path):
    graph = "g (float[N, 4] x) => (float[N, 4] y) <float[2, 2] w = {1, 2, 3, 4}> { d = Det(w)  y = Mul(x, d) }"
    with pytest.raises(ConversionError, match="uses Det"):
        prepare(tiny.save_onnx(tmp_path / "m.onnx", graph), tmp_path / "p", X, Y)
    with (
        mock.patch("ortserve.training.from_onnx._WRONG_GRADIENT", set()),
        pytest.raises(ConversionError, match="Det reads"),
    ):
        prepare(tmp_path / "m.onnx", tmp_path / "p", X, Y)
    assert not (tmp_path / "p").exists()


def test_resuming_is_exact_even_with_dropout(prepared, tmp_path):
    first, second = Trainer(prepared, seed=5), Trainer(prepared)
    assert first.step(X, Y) != second.step(X, Y)
    first.save(tmp_path / "checkpoint")
    second.load(tmp_path / "checkpoint")
    assert [first.step(X, Y) for _ in range(3)] == [second.step(X, Y) for _ in range(3)]


def test_checkpoints_are_whole_or_refused(prepared, tmp_path):
    trainer, file = Trainer(prepared), tmp_path / "checkpoint.npz"
    trainer.save(file)
    saved, arrays = file.read_bytes(), dict(np.load(file))
    trainer.step(X, Y)
    with mock.patch("os.fsync", side_effect=OSError("full")), pytest.raises(OSError, match="full"):
        trainer.save(file)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [saved]
    for cause, change in {"upgrade": {"format": 2}, "another model": {"state/0.bias": np.zeros(9)}}.items():
        np.savez(file, **arrays | change)
        with pytest.raises(ValueError, match=cause):
            trainer.load(file)
    file.write_bytes(saved[:-50])
    with pytest.raises(ValueError, match="not a whole checkpoint"):
        trainer.load(file)
    assert trainer.steps == 1


@pytest.mark.parametrize(
    ("x", "y"),
    [(X * np.nan, Y), (X, Y + 1), (X, Y - 1), (X, Y[:1]), (X, Y / 2), (X[:, :3], Y), (X[0], Y), (X[:0], Y[:0])],
)
def test_a_bad_batch_is_an_error_and_changes_nothing(prepared, prepared_from_file, x, y):
    for trainer in (Trainer(prepared), Trainer(prepared_from_file)):
        before = copy.deepcopy(trainer.state)
        with pytest.raises((ValueError, FloatingPointError)):
            trainer.step(x, y)
        np.testing.assert_equal((trainer.state, trainer.steps), (before, 0))


def test_a_gradient_that_is_not_finite_changes_nothing(tmp_path):
    prepare(nn.Linear(4, 3, bias=False), tmp_path, X, Y, loss=lambda output, _: output.square().sum(1).sqrt().mean())
    trainer = Trainer(tmp_path)
    with pytest.raises(FloatingPointError, match="gradient of 'weight'"):
        trainer.step(X * 0, Y)
    assert np.isfinite(trainer.state["weight"]).all()


def test_a_transposed_target_is_refused(tmp_path):
    for number, model in enumerate((nn.Linear(4, 3), linear_file(tmp_path))):
        prepare(model, tmp_path / str(number), X, random(8, 3), loss="mse")
        with pytest.raises(ValueError, match="shape"):
            Trainer(tmp_path / str(number)).step(X, random(3, 8))


@pytest.mark.slow
def test_a_hugging_face_model_with_a_mask(tmp_path):
    model = transformers.BertForSequenceClassification(
        transformers.BertConfig(**tiny.ENCODER | {"num_hidden_layers": 1})
    )
    ids = torch.arange(18).view(3, 6) % 7
    prepare(model, tmp_path, {"input_ids": ids, "attention_mask": ids.sign()}, Y[:3] % 2)
    trainer, other = Trainer(tmp_path), {"input_ids": ids[1:, :5], "attention_mask": ids[1:, :5].sign()}
    np.testing.assert_allclose(trainer.predict(other), model.eval()(**other).logits.detach(), atol=1e-5)
    assert trainer.step(other, Y[:2]) > 0


def test_a_part_left_in_eval_mode_keeps_its_statistics(tmp_path):
    (model := mlp())[1].eval()
    prepare(model, tmp_path, X, Y)
    (trainer := Trainer(tmp_path)).step(X, Y)
    assert not trainer.state["1.running_mean"].any()


def test_the_exported_model_refuses_sizes_at_which_forward_takes_another_branch(tmp_path):
    class Pooling(nn.Linear):
        def forward(self, x):
            return super().forward(x.mean(1) if x.shape[1] % 2 and x.shape[1] < 9 else x.sum(1))

    prepare(model := Pooling(4, 3), tmp_path, random(8, 5, 4), Y)
    trainer = Trainer(tmp_path)
    for x in (random(1, 1, 4), random(20, 7, 4)):
        np.testing.assert_allclose(trainer.predict(x), model(x).detach(), atol=1e-5)
    for length, cause in ((6, "% 2"), (11, "< 9")):
        with pytest.raises(ValueError, match=f"prepared for inputs where .*{cause}"):
            trainer.predict(random(2, length, 4))


def test_pythons_random_numbers_are_refused(tmp_path):
    with pytest.raises(ConversionError, match="random numbers"):
        prepare(nn.Sequential(nn.Linear(4, 3), Function(lambda x: x * np.random.rand())), tmp_path, X, Y)


def test_freezing_is_refused_where_weights_have_lost_their_names(tmp_path):
    graph = f"g (float[N, 4] x) => (float[N, 3] y) <{WEIGHTS.replace(' w ', ' val_7 ')}> {{ y = Gemm(x, val_7, b) }}"
    with pytest.raises(ValueError, match="val_7"):
        prepare(tiny.save_onnx(tmp_path / "m.onnx", graph), tmp_path / "p", X, Y, frozen=["b"])


def test_the_trainer_imports_only_numpy_and_onnx_runtime(prepared, tmp_path):
    program = f"""
import sys, numpy, onnxruntime
before = set(sys.modules)
from ortserve.training import Trainer
trainer = Trainer({str(prepared)!r})
trainer.step(numpy.eye(4), [0, 1, 2, 0]); trainer.save("checkpoint"); trainer.export("m.onnx")
added = [name for name in set(sys.modules) - before if getattr(sys.modules[name], "__file__", None)]
print(*sorted({{name.partition(".")[0] for name in added}} - sys.stdlib_module_names - {{"numpy"}}))
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True) == "ortserve\n"
