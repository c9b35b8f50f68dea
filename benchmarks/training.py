"""`python -m benchmarks.training`: a forward and backward pass through ORTModule, and through PyTorch."""

import argparse
import copy
import os
import time
from functools import partial

import torch
import transformers
from torch import nn

from benchmarks.alternating import median_ms
from torch_ort import ORTModule


def bert(layers: int, width: int) -> nn.Module:
    sizes = {"hidden_size": width, "num_attention_heads": width // 32, "intermediate_size": 4 * width}
    return transformers.BertForSequenceClassification(transformers.BertConfig(num_hidden_layers=layers, **sizes))


def resnet() -> nn.Module:
    config = transformers.ResNetConfig(embedding_size=32, hidden_sizes=[32, 64], depths=[2, 2], layer_type="basic")
    return transformers.ResNetForImageClassification(config)


def tokens(batch: int, length: int) -> tuple[torch.Tensor, ...]:
    return torch.randint(30_000, (batch, length)), (torch.arange(length) < torch.randint(8, length, (batch, 1))).long()


# Each is first called at another size, so that the graph which is timed has dynamic sizes, as in a real run.
CASES = {
    "MLP 784-500-10, batch 64": (
        lambda: nn.Sequential(nn.Linear(784, 500), nn.ReLU(), nn.Linear(500, 10)),
        lambda less: (torch.randn(64 - less, 784),),
    ),
    "ResNet, 4 blocks, 32x3x64x64": (resnet, lambda less: (torch.randn(32 - less, 3, 64, 64),)),
    "BERT, 2 layers of 128, 8x64": (partial(bert, 2, 128), lambda less: tokens(8 - less, 64 - less)),
    "BERT, 6 layers of 384, 16x64": (partial(bert, 6, 384), lambda less: tokens(16 - less, 64 - less)),
}


def step(model: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
    model.zero_grad()
    output = model(*inputs)
    logits = getattr(output, "logits", output)
    nn.functional.cross_entropy(logits, torch.arange(len(logits)) % 2).backward()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="part of a model's name")
    options = parser.parse_args()
    os.environ["ORTMODULE_FALLBACK_POLICY"] = "FALLBACK_DISABLE"
    print("| Model | PyTorch, ms | ORTModule, ms | Ratio | First two steps, s |\n| --- | --- | --- | --- | --- |")
    for name, (build, make_inputs) in CASES.items():
        if options.only in name:
            torch.manual_seed(0)
            model, inputs, started = build().train(), make_inputs(0), time.perf_counter()
            wrapped = ORTModule(copy.deepcopy(model))
            for each in (make_inputs(1), inputs):
                step(wrapped, each)
            first = time.perf_counter() - started
            theirs, ours = median_ms(partial(step, model, inputs), partial(step, wrapped, inputs), rounds=20)
            print(f"| {name} | {theirs:.1f} | {ours:.1f} | {ours / theirs:.2f} | {first:.0f} |", flush=True)


if __name__ == "__main__":
    main()
