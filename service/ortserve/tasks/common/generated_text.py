"""Shared by the tasks whose answer is a text that a decoder generates."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field
from tokenizers import Tokenizer

from ortserve.bundle.decoder import TOKENS, Options
from ortserve.bundle.manifest import Interface
from ortserve.config.fields import WHOLE
from ortserve.errors import InvalidInputError
from ortserve.runtime.session import Tensors
from ortserve.tasks.common.text import read_tokenizer
from ortserve.tasks.common.values import CutShort, Encoded, Parameters
from ortserve.tasks.common.words import closed_up

MOST_BEAMS = 16


class GenerationParameters(Parameters):
    """By default, each is the model's saved setting."""

    max_new_tokens: Annotated[int, WHOLE] | None = Field(None, ge=1, description="The answer is cut after so many.")
    num_beams: Annotated[int, WHOLE] | None = Field(None, ge=1, le=MOST_BEAMS, description="1 is greedy decoding.")


class AnswerSettings(BaseModel):
    answer_tokenizer_file: str
    joins: tuple[str, ...] = ()  # see `closed_up`
    strips: bool = False


class TextWriter:
    def __init__(self, interface: Interface, folder: Path, tokenizer: Tokenizer | None = None) -> None:
        """`tokenizer` is the tokenizer for answers, if the task has already loaded it."""
        assert interface.graph.decoder
        self._settings = AnswerSettings.model_validate(interface.settings)
        self._rules = interface.graph.decoder.rules
        self._most_new_tokens = interface.graph.decoder.positions - 1
        self._tokenizer = tokenizer or read_tokenizer(folder / self._settings.answer_tokenizer_file)

    def asking(self, encoded: Encoded, parameters: GenerationParameters) -> Encoded:
        """Adds what the decoder needs to the encoder's one row."""
        options = self._options(parameters)
        if options.max_new_tokens > self._most_new_tokens:
            raise InvalidInputError(f"max_new_tokens: this model writes at most {self._most_new_tokens}")
        encoded.rows[0] |= options.with_start([self._rules.decoder_start_token_id])
        return encoded

    def prediction(self, outputs: list[Tensors], parameters: GenerationParameters) -> Any:
        rules = self._rules
        tokens = outputs[0][TOKENS].tolist()
        text = closed_up(self._tokenizer.decode(tokens), self._settings.joins)
        prediction = {"text": text.strip() if self._settings.strips else text}
        is_at_limit = len(tokens) > self._options(parameters).max_new_tokens
        has_ended_itself = tokens[-1] in rules.eos_token_id and not rules.forced_eos_token_id
        return CutShort(prediction) if is_at_limit and not has_ended_itself else prediction

    def _options(self, asked: GenerationParameters) -> Options:
        return Options(asked.max_new_tokens or self._rules.max_new_tokens, asked.num_beams or self._rules.num_beams)
