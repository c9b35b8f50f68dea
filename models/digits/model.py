"""Scores an 8x8 image for each of the digits 0 to 9."""

import torch
from torch import nn


class Digits(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden = nn.Linear(64, 128)
        self.output = nn.Linear(128, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.output(self.hidden(x / 16).relu())


def build() -> nn.Module:
    return Digits()
