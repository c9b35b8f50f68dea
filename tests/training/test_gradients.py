import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

from tests.support import tiny
from tests.support.training import assert_same_step, mlp, pair
from tests.support.wrapping import Function, random


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4))

    def forward(self, x):
        return (x + self.body(x)).relu()


class Apply(nn.Module):
    """Runs every layer on the one input, so that many cases share one conversion."""

    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.ModuleList(layer if isinstance(layer, nn.Module) else Function(layer) for layer in layers)

    def forward(self, x):
        return torch.cat([layer(x).flatten() for layer in self.layers]) * 10


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_the_mlp_at_several_batch_sizes():
    models = pair(nn.Sequential(nn.Linear(784, 500), nn.ReLU(), nn.Linear(500, 10)))
    for size in (4, 7, 9, 1):
        assert_same_step(*models, random(size, 784))
    assert [(each.stage, each.provider, each.calls) for each in models[0].placements[2:4]] == [
        ("forward", "cpu", 2),
        ("backward", "cpu", 2),
    ]


def test_a_resnet_with_batch_norm_and_both_kinds_of_pooling():
    stem = [nn.Conv2d(3, 4, 5, 2, 2), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    models = pair(
        nn.Sequential(*stem, Block(), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))
    )
    for size in (4, 5):
        assert_same_step(*models, random(size, 3, 22, 25))


@pytest.mark.slow
def test_bert_with_dropout_padding_and_changing_sizes():
    config = transformers.BertConfig(**tiny.ENCODER | {"num_hidden_layers": 1, "initializer_range": 0.1})
    models = pair(transformers.BertForSequenceClassification(config).train())
    for batch, length in ((4, 9), (3, 12), (5, 7)):
        mask = torch.arange(length) < torch.randint(2, length, (batch, 1))
        assert_same_step(*models, torch.randint(5, (batch, length)), mask.long())
    assert len(models[0].placements) == 4


def test_torchs_own_transformer_layer_with_dropout_and_in_validation():
    wrapped, twin = pair(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True))
    assert_same_step(wrapped, twin, x := random(3, 5, 8))
    with torch.no_grad():
        torch.testing.assert_close(wrapped.eval()(x), twin.eval()(x))


def test_attention_to_nothing_gives_zeros():
    mask = torch.tensor([[0, -torch.inf, 1], [-torch.inf] * 3, [-torch.inf, torch.finfo().min, -torch.inf]])
    model = Function(lambda x: functional.scaled_dot_product_attention(x, x * 2, x + 1, mask))
    assert_same_step(*pair(model), random(2, 3, 4))


def test_convolutions():
    model = Apply(
        nn.Conv2d(4, 6, (3, 2), (2, 3), (1, 0), groups=2),
        nn.Conv2d(4, 4, 3, padding=5, dilation=2, groups=4, bias=False),
        nn.ConvTranspose2d(4, 6, 3, 2, 1, output_padding=1, groups=2),
        nn.ConvTranspose2d(4, 2, 2, dilation=2),
        nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 2, 4, 3)),
    )
    assert_same_step(*pair(model), random(2, 4, 8, 9))


def test_pooling():
    model = Apply(
        nn.AvgPool2d(3, 2, 1),
        nn.AvgPool2d(3, 2, 1, count_include_pad=False),
        nn.AvgPool2d((2, 4), ceil_mode=True),
        nn.AdaptiveAvgPool2d((3, 2)),
        nn.MaxPool2d(2, ceil_mode=True),
    )
    assert_same_step(*pair(model), random(2, 3, 8, 9))


def test_norms_activations_and_random_draws():
    layers = [nn.GroupNorm(2, 4), nn.LayerNorm(3), nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Softmax(1), nn.Dropout2d()]
    assert_same_step(
        *pair(Apply(*layers, lambda x: x * torch.randn_like(x), lambda x: x * torch.rand(2, 1, 1, 1))),
        random(2, 4, 3, 3),
    )


def test_a_loss_inside_the_graph_is_not_scaled_by_its_count_of_labels():
    model = Apply(lambda x: functional.cross_entropy(x, torch.tensor([0, 2, -100, 1, 1, -100])))
    assert_same_step(*pair(model), random(6, 3))


def test_a_small_epsilon_survives():
    assert_same_step(*pair(Function(lambda x: x / (x.square() + 1e-8).sqrt() * 1e-4)), torch.zeros(3))


def test_repeated_indices_add_up():
    model = nn.Sequential(nn.Embedding(3, 64, padding_idx=0), Function(lambda x: x[torch.arange(20_000) % 2] * 1e3))
    assert_same_step(*pair(model), torch.tensor([[0, 1], [2, 1]]))


def test_an_embedding_whose_gradient_is_scaled_by_frequency():
    assert_same_step(*pair(nn.Embedding(5, 3, scale_grad_by_freq=True)), torch.tensor([[0, 1, 1], [4, 1, 0]]))


def test_results_that_are_views_stay_views():
    def views(x):
        doubled = x.t() * 2
        return doubled[1:, ::2], doubled, x[:, 1], None

    wrapped, twin = pair(Function(views))
    for size in (4, 5):
        x = random(size, 3).requires_grad_()
        torch.testing.assert_close(wrapped(x), twin(x))


@pytest.mark.gpu
def test_on_cuda():
    wrapped, twin = pair(mlp().eval().cuda())
    assert_same_step(wrapped, twin, random(5, 4).cuda())
    assert {each.provider for each in wrapped.placements} == {"cuda"}
