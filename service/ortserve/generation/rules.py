"""Applies a model's generation settings to the scores of the next token, with the results that transformers gets."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortserve.bundle.decoder import Rules

Scores = NDArray[np.float32]  # one for each token of the vocabulary


def apply_rules(rules: Rules, scores: Scores, tokens: list[int], new: int, max_new_tokens: int) -> None:
    """Edits `scores` in place. `tokens` are the sequence so far, of which the last `new` were generated."""
    if rules.repetition_penalty != 1:
        seen = scores[tokens]
        scores[tokens] = np.where(seen < 0, seen * rules.repetition_penalty, seen / rules.repetition_penalty)
    banned = [word[-1] for word in rules.bad_words_ids if _ends_with(tokens, word[:-1])]
    if size := rules.no_repeat_ngram_size:
        ending = tokens[len(tokens) - size + 1 :]
        banned += [
            tokens[at + size - 1] for at in range(len(tokens) - size + 1) if tokens[at : at + size - 1] == ending
        ]
    if new < rules.min_new_tokens:
        banned += rules.eos_token_id
    scores[banned] = -np.inf
    forces_first = rules.forced_bos_token_id is not None and len(tokens) - new == 1
    if forces_first and not new:
        _force(scores, rules.forced_bos_token_id)
    if rules.forced_eos_token_id and new == max_new_tokens - 1:
        _force(scores, list(rules.forced_eos_token_id))
    scores[list(rules.suppress_tokens)] = -np.inf
    if new == forces_first:
        scores[list(rules.begin_suppress_tokens)] = -np.inf
    if rules.renormalize_logits:
        scores -= log_sum_exp(scores)


def log_sum_exp(scores: Scores) -> Any:
    highest = scores.max()
    return highest + np.log(np.exp(scores - highest).sum()) if np.isfinite(highest) else highest


def _ends_with(tokens: list[int], ending: tuple[int, ...]) -> bool:
    return not ending or tuple(tokens[-len(ending) :]) == ending


def _force(scores: Scores, token: int | list[int] | None) -> None:
    scores.fill(-np.inf)
    scores[token] = 0
