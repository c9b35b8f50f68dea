"""Finds when each token is spoken, from where some of the decoder's attention heads look."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray


def token_frames(attention: Sequence[NDArray[Any]], filter_width: int) -> NDArray[np.int64]:
    """Returns each token's frame, given its attention as [heads, frames]. The last is repeated for the end token."""
    if not attention:
        return np.zeros(1, np.int64)
    heads = np.stack(attention, axis=1)
    strength = np.mean([_median_filtered(_standardised(head), filter_width) for head in heads], axis=0)
    frames = _first_columns_of_cheapest_path(-strength)
    return np.append(frames, frames[-1])


def _standardised(weights: NDArray[Any]) -> NDArray[Any]:
    spread = weights.std(0)
    return np.asarray((weights - weights.mean(0)) / np.where(spread > 0, spread, 1))


def _median_filtered(weights: NDArray[Any], width: int) -> NDArray[Any]:
    reach = width // 2
    if weights.shape[1] <= reach:
        return weights
    padded = np.pad(weights, ((0, 0), (reach, reach)), "reflect")
    return np.sort(sliding_window_view(padded, width, axis=1))[..., reach]


def _first_columns_of_cheapest_path(costs: NDArray[Any]) -> NDArray[np.int64]:
    """Dynamic time warping: the path goes from the first corner to the last, by steps right, down, or both."""
    rows, columns = costs.shape
    # Each line holds one antidiagonal, whose cells depend only on the two lines before it.
    totals = np.full((rows + columns + 1, rows + 1), np.inf, np.float32)
    for row in range(1, rows + 1):
        totals[row + 1 : row + 1 + columns, row] = costs[row - 1]
    totals[0, 0] = 0
    for line in range(2, len(totals)):
        totals[line, 1:] += np.minimum(totals[line - 2, :-1], np.minimum(totals[line - 1, :-1], totals[line - 1, 1:]))
    firsts = np.zeros(rows, np.int64)
    line, row = rows + columns, rows
    while row and line > row:
        firsts[row - 1] = line - row - 1
        both, down, right = totals[line - 2, row - 1], totals[line - 1, row - 1], totals[line - 1, row]
        goes_both_ways = both < min(down, right)
        row -= goes_both_ways or down < min(both, right)
        line -= 1 + goes_both_ways
    return firsts
