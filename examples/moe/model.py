"""Reads an 8x8 digit as a sequence of rows, through one Transformer layer with four experts."""

import torch
from torch import nn

from ort_moe.layers import TransformerMoEEncoderLayer


class RowReader(nn.Module):
    def __init__(self, grid=None):
        super().__init__()
        self.embed, self.positions = nn.Linear(8, 32), nn.Embedding(8, 32)
        self.layer = TransformerMoEEncoderLayer(32, 4, 64, dropout=0, nexperts=4, distribution_grid=grid)
        self.classify = nn.Linear(32, 10)

    def forward(self, rows):
        tokens = self.embed(rows / 4) + self.positions(torch.arange(rows.shape[1]))
        return self.classify(self.layer(tokens.transpose(0, 1)).mean(0))


def build():
    return RowReader()
