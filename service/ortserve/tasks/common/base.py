"""A task turns one input of a request into rows of tensors, and their outputs into a prediction."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import Enum, IntEnum
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, TypeVar

from pydantic import BaseModel

from ortserve.bundle.manifest import Interface
from ortserve.config.server import InputLimits
from ortserve.runtime.session import Tensors
from ortserve.tasks.common.agreement import (
    DIFFERENT,
    Agreement,
    OutputPairs,
    difference,
    ranking_difference,
    same_labels,
    similarity,
)
from ortserve.tasks.common.own_code import OwnCode
from ortserve.tasks.common.scoring import BY_ACTIVATION, Scoring
from ortserve.tasks.common.signature import Signature
from ortserve.tasks.common.values import Encoded as Encoded
from ortserve.tasks.common.values import Parameters as Parameters

if TYPE_CHECKING:
    from ortserve.tasks.common.text import TextEncoder

# A size counts characters, and four for each number.
INLINE_INPUTS = 16
_INLINE_SIZE = 4096  # of all the inputs together
_HEAVY_SIZE = 2**15  # of one input
_NUMBER_SIZE = 4

PATIENT_QUEUE_SECONDS = 40.0  # for tasks where one input takes seconds, so that a few callers are not refused


class Cost(IntEnum):
    """How costly some inputs are to encode and decode, which decides where that work runs."""

    INLINE = 0  # less than handing them to a thread
    LIGHT = 1
    HEAVY = 2  # a single input would keep other calls waiting


class View(BaseModel, frozen=True):
    """How the console and the load test present a task."""

    # "text" takes any text. "example" takes a string, or an object of strings, like the task's example.
    form: Literal["text", "text-pair", "example", "image", "image-or-text", "audio", "json"] = "json"
    result: Literal["ranking", "spans", "vector", "boxes", "masks", "transcript", "text", "json"] = "json"
    label_key: str = "label"  # in a ranking
    takes_labels: bool = False  # `candidate_labels`, which make the result a ranking
    ranks_documents: bool = False  # the form is a query and documents, each of which is sent as a pair with it
    compares_inputs: bool = False  # the form takes several, and the result is how similar their vectors are


class Capability(Enum):
    """What a protocol may need of a model. The value names such a model in a message."""

    EMBED = "an embedding model"  # from a string to a vector
    EMBED_TOKENS = "a multi-vector embedding model"  # from a string to a vector for each token
    RERANK = "a cross-encoder with one score or a multi-vector model"  # from a `QueryAndDocument` to its relevance
    EMBED_SPARSE = "a sparse embedding model"  # from a string to indices and values
    CLASSIFY_TEXT = "a text classifier"  # from a string or a pair to ranked labels
    FIND_ENTITIES = "a token classifier"  # from a string to labelled spans
    ANSWER = "a question-answering model"  # from a `Question` to its best answers
    FILL_MASK = "a fill-mask model"  # from a `MaskedText` to ranked tokens, with their ids
    DETECT = "an object detector"  # from an image to labelled boxes
    SEGMENT = "a segmentation model"  # from an image to labelled masks
    TRANSCRIBE = "a speech recognition model"  # from a recording to an object with its text, and a `Recording` to more
    TRANSLATE_SPEECH = "a speech model that translates"  # the same, into English
    WRITE_TEXT = "a model that generates text"  # from a string or an image to an object with the text


class QueryAndDocument(NamedTuple):
    """A reranker's input. It is a pair even if the document is empty, as in sentence-transformers."""

    query: str
    document: str
    most_document_tokens: int | None = None
    most_chunks: int = 1  # a document that does not fit runs in up to so many windows, and the best one counts


class Question(NamedTuple):
    question: str
    context: str
    most_answers: int


class MaskedText(NamedTuple):
    text: str
    targets: Sequence[str] = ()  # only these words are ranked, if there are any


P = TypeVar("P", bound=Parameters)


class Task(ABC, Generic[P]):
    """Methods may be called from any thread."""

    parameters: type[Parameters] = Parameters
    view = View()
    signature: Signature  # for the Open Inference Protocol
    capabilities: frozenset[Capability] = frozenset()
    encoder: "TextEncoder"  # only a task that reads text has one
    own_code: OwnCode | None = None  # of hooks or a chain
    takes_files = False
    least_cost = Cost.INLINE  # if this is above INLINE, not even `cost` is called on the event loop
    can_send_bytes = False  # its first graph takes an image, which it normalises by an `ImageRecipe`
    sends_bytes = False  # the graph was rewritten to normalise the image itself, so rows hold bytes
    usual_queue_seconds = 10.0  # the default of max_queue_seconds
    encodes_together = False  # `encode_together` is much quicker than `encode`

    def __init__(self, interface: Interface, folder: Path, limits: InputLimits) -> None:
        self.interface = interface
        self.limits = limits

    def split(self, inputs: Any) -> Sequence[Any]:
        """A request's `inputs` as a list."""
        return inputs if isinstance(inputs, list) else [inputs]

    def cost(self, values: Sequence[Any], parameters: P) -> Cost:
        if len(values) <= INLINE_INPUTS and _room_left(values, _INLINE_SIZE) >= 0:
            return Cost.INLINE
        # The size of a file says little.
        is_heavy = not self.takes_files and any(_room_left(value, _HEAVY_SIZE) < 0 for value in values)
        return Cost.HEAVY if is_heavy else Cost.LIGHT

    def expected_tokens(self, values: Sequence[Any], parameters: P) -> int | None:
        """A quick estimate of the inputs' tokens, for admission. None if they are not texts."""
        if self.takes_files or not hasattr(self, "encoder"):
            return None
        most = self.encoder.max_length
        tokens = 0
        for value in values:
            rows = value.most_chunks if type(value) is QueryAndDocument else 1
            tokens += min(_rough_tokens(value), most * rows)
        return tokens

    @abstractmethod
    def encode(self, value: Any, parameters: P) -> Encoded:
        """Raises `InvalidInputError`."""

    def encode_together(self, values: Sequence[Any], parameters: P) -> list[Encoded]:
        """The same as `encode` for each. The inputs are small, and may come from different requests."""
        return [self.encode(value, parameters) for value in values]

    @abstractmethod
    def decode(self, outputs: list[Tensors], encoded: Encoded, parameters: P) -> Any:
        """Returns JSON values or NumPy arrays, a `CutShort`, or the `Encoded` of the input's next step."""

    @abstractmethod
    def example(self) -> Any:
        """An `inputs` value that this model answers, or None if none is known."""

    @staticmethod
    def agreement(pairs: OutputPairs) -> Agreement:
        """How well two runs agree on one output, in the terms that matter to this task's users."""
        return Agreement(same_label=same_labels(pairs))

    @staticmethod
    def scoring(interface: Interface) -> Scoring:
        return BY_ACTIVATION[interface.settings.get("activation", "softmax")]

    def difference(self, ours: Any, theirs: Any) -> str | None:
        """How a prediction differs from the reference library's, if it does. The build asks this."""
        return ranking_difference(ours, theirs) if self._is_ranking(ours) else difference(ours, theirs)

    def similarity(self, ours: Any, theirs: Any) -> float:
        """Compares two versions' predictions: 1 for the same answer, -1 for another, and a cosine for vectors."""
        if not self._is_ranking(ours):
            return similarity(ours, theirs)
        # Where several labels may apply at once, they must be the same ones.
        applying = [[x.get("label") for x in ranking if x["score"] > 0.5] for ranking in (ours, theirs)]
        if max(map(len, applying)) > 1 and {*applying[0]} != {*applying[1]}:
            return DIFFERENT
        return similarity(ours[0], theirs[0])

    def _is_ranking(self, prediction: Any) -> bool:
        may_rank = self.view.result == "ranking" or self.view.takes_labels
        return may_rank and isinstance(prediction, list) and isinstance(prediction[0], dict)


def _rough_tokens(value: Any) -> int:
    if isinstance(value, str):
        return 2 + len(value) // (4 if value.isascii() else 2)
    texts = islice(value.values() if isinstance(value, dict) else value, 2) if isinstance(value, dict | tuple) else ()
    return 1 + sum(_rough_tokens(each) for each in texts if isinstance(each, str))


def _room_left(value: Any, room: int) -> int:
    """`room` minus the size of `value`. It stops once that is negative, so a large value is as cheap as a small one."""
    if isinstance(value, str | bytes):
        return room - len(value) - 1
    if isinstance(value, dict):
        value = value.values()
    elif not isinstance(value, list | tuple):
        return room - _NUMBER_SIZE * int(getattr(value, "size", 1))
    elif value and type(value[0]) in (int, float) and type(value[-1]) in (int, float):
        return room - _NUMBER_SIZE * len(value)
    for each in value:
        if (room := _room_left(each, room - 1)) < 0:
            break
    return room
