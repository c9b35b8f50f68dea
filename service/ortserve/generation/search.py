"""Chooses one row's tokens from the decoder's scores. A search sees nothing of the rows that share its steps."""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortserve.bundle.decoder import LOGITS, SCORE, START, TOKENS, Options, Rules
from ortserve.generation.rules import Scores, apply_rules, log_sum_exp
from ortserve.runtime.session import Tensors

_NO_BEAM = -1e9  # the initial score of all beams but the first: they start identical, so only one is continued


class Search(ABC):
    def __init__(self, rules: Rules, row: Tensors) -> None:
        self.options = Options.of(row)
        self.position = 0  # of the token that the decoder takes next
        self.beams: list[list[int]] = [row[START].tolist() for _ in range(self.options.beams)]
        self.outputs: Tensors | None = None  # set once the search has ended
        self._rules = rules
        self._start_length = len(row[START])

    def next_inputs(self) -> list[int]:
        return [beam[self.position] for beam in self.beams]

    def advance(self, logits: Scores, attention: NDArray[Any] | None) -> list[int] | None:
        """Takes one row of `logits` for each beam. Returns each new beam's parent, or None if no beam has moved."""
        self.position += 1
        if self.position < self._start_length:
            return None
        if not self.options.max_new_tokens:
            self.outputs = {LOGITS: logits[0].copy()}
        elif not np.isfinite(logits.max()):
            self._end(self.beams[0], math.nan)
        else:
            return self._choose(logits)
        return None

    @abstractmethod
    def _choose(self, logits: Scores) -> list[int] | None: ...

    @property
    def _new(self) -> int:
        return len(self.beams[0]) - self._start_length

    def _restrict(self, scores: Scores, tokens: list[int]) -> None:
        apply_rules(self._rules, scores, tokens, self._new, self.options.max_new_tokens)

    def _end(self, tokens: list[int], score: float = 0) -> None:
        self.outputs = {TOKENS: np.array(tokens, np.int64), SCORE: np.array(score, np.float32)}


class GreedySearch(Search):
    def _choose(self, logits: Scores) -> None:
        (tokens,) = self.beams
        self._restrict(logits[0], tokens)
        tokens.append(int(logits[0].argmax()))
        if tokens[-1] in self._rules.eos_token_id or self._new == self.options.max_new_tokens:
            self._end(tokens)


class BeamSearch(Search):
    """Ranks beams and stops exactly as transformers does."""

    def __init__(self, rules: Rules, row: Tensors) -> None:
        super().__init__(rules, row)
        self._scores = np.full(len(self.beams), _NO_BEAM, np.float32)
        self._scores[0] = 0
        self._finished: list[tuple[float, list[int]]] = []  # the best first

    def _choose(self, logits: Scores) -> list[int] | None:
        rules = self._rules
        width = len(self.beams)
        length = self._new + 1
        is_at_limit = length == self.options.max_new_tokens
        running = []
        for rank, (score, parent, token) in enumerate(self._best_continuations(logits)):
            tokens = [*self.beams[parent], token]
            if not (is_at_limit or token in rules.eos_token_id):
                running.append((score, parent, tokens))
            elif rank < width and (score > -math.inf or not rank):
                self._finished.append((score / length**rules.length_penalty, tokens))
        self._finished = sorted(self._finished, key=lambda each: -each[0])[:width]
        if len(running) < width or not self._may_improve(running[0][0], length):
            self._end(self._finished[0][1])
            return None
        scores, parents, beams = zip(*running[:width], strict=True)
        self._scores = np.array(scores, np.float32)
        self.beams = list(beams)
        return list(parents)

    def _best_continuations(self, logits: Scores) -> list[tuple[float, int, int]]:
        """The best (score, beam, token) candidates: enough to fill the beams even if every beam could also end."""
        count = len(self.beams) * max(2, 1 + len(self._rules.eos_token_id))
        found: list[tuple[float, int, int]] = []
        for beam, (scores, tokens) in enumerate(zip(logits, self.beams, strict=True)):
            scores -= log_sum_exp(scores)
            self._restrict(scores, tokens)
            best = np.argpartition(scores, -min(count, len(scores)))[-count:]
            found += zip((scores[best] + self._scores[beam]).tolist(), [beam] * len(best), best.tolist(), strict=True)
        return sorted(found, key=lambda each: (-each[0], *each[1:]))[:count]

    def _may_improve(self, best_running: float, length: int) -> bool:
        rules = self._rules
        if len(self._finished) < len(self.beams):
            return True
        if rules.early_stopping == "never" and rules.length_penalty > 0:
            length = self.options.max_new_tokens
        return rules.early_stopping is not True and best_running / length**rules.length_penalty > self._finished[-1][0]
