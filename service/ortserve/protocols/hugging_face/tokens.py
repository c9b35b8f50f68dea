"""TEI's /tokenize, which runs no model."""

from itertools import accumulate
from typing import Any, NoReturn

from pydantic import BaseModel, Field
from tokenizers import Encoding

from ortserve.errors import InvalidInputError, TooLargeError
from ortserve.loading.version import Version
from ortserve.pipeline.call import Result
from ortserve.protocols.hugging_face.choice import TEI_MODELS, chosen_model
from ortserve.protocols.hugging_face.errors import WrongModelError
from ortserve.protocols.hugging_face.tei import texts_of
from ortserve.protocols.retrieval import EXAMPLE_QUERY
from ortserve.web.errors import Reply
from ortserve.web.json_arrays import dumps
from ortserve.web.json_body import parse_as
from ortserve.web.protocol import Dumps, Endpoint, HttpRequest, PinnedVersion

_TOKEN_BYTES = 512  # as Python objects, and then as JSON. A text has at most one token for each of its bytes


class TokenizeRequest(BaseModel, strict=True):
    inputs: Any = Field(description="A string, or a list of strings.", examples=["The quick brown fox."])
    add_special_tokens: bool = True
    prompt_name: str | None = None
    version: PinnedVersion = None


class Tokenize(Endpoint[None]):
    """All the tokens of each text and its prompt, with offsets in UTF-8 bytes."""

    paths = ("/tokenize", "/hf/{model}/tokenize")
    schema = TokenizeRequest
    takes_any_model = True

    def is_quick(self, request: HttpRequest) -> bool:
        return False

    def read(self, request: HttpRequest) -> Reply:
        model = chosen_model(request.routes(), request.path_parameters.get("model"), TEI_MODELS)
        asked = parse_as(TokenizeRequest, request.body, self.settings, request.memory)
        if not (encoder := getattr(self.task_of(request, model, request.version(asked.version)), "encoder", None)):
            raise WrongModelError(f"the model {model!r} takes no text, or has a hooks.py")
        if (prompt := encoder.prompt(asked.prompt_name)).template:
            raise InvalidInputError("this model puts its texts into a chat template, which /tokenize does not apply")
        if len(texts := texts_of(asked.inputs)) > self.settings.max_inputs:
            raise TooLargeError(f"there are {len(texts)} inputs, and max_inputs is {self.settings.max_inputs}")
        texts = [prompt.text + each for each in texts]
        request.memory.grow(_TOKEN_BYTES * sum(len(each.encode()) for each in texts))
        encodings = encoder.tokenizer.encode_batch(texts, add_special_tokens=asked.add_special_tokens)
        return Reply(dumps(list(map(_tokens, texts, encodings))))

    def example(self, served: Version, inputs: Any) -> Any:
        return {"inputs": EXAMPLE_QUERY} if hasattr(served.task, "encoder") else None

    def write(self, result: Result, asked: None, dumps: Dumps) -> NoReturn:
        raise NotImplementedError


def _tokens(text: str, encoding: Encoding) -> list[dict[str, Any]]:
    in_bytes = list(accumulate((len(character.encode()) for character in text), initial=0))
    parts = zip(encoding.ids, encoding.tokens, encoding.special_tokens_mask, encoding.offsets, strict=True)
    return [
        {"id": number, "text": token, "special": True, "start": None, "stop": None}
        if special
        else {
            "id": number,
            "text": text[start:stop],
            "special": False,
            "start": in_bytes[start],
            "stop": in_bytes[stop],
        }
        for number, token, special, (start, stop) in parts
    ]
