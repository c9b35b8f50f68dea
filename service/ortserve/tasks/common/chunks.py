"""A long document as several rows, so that a reranker reads more than its start."""

from ortserve.errors import InvalidInputError
from ortserve.runtime.session import Tensors
from ortserve.tasks.common.base import QueryAndDocument
from ortserve.tasks.common.text import TextEncoder, windows
from ortserve.tasks.common.values import Encoded

_OVERLAP = 128  # tokens that a window shares with the next; at most a quarter of it


def pair_in_chunks(encoder: TextEncoder, pair: QueryAndDocument, prompt_name: str | None) -> Encoded:
    """Each row has the query. As when a pair is cut, a long query gets at least half of the room."""
    if pair.most_chunks == 1:
        return encoder.encode(pair.query, pair.document, pair.most_document_tokens, prompt_name)
    row, (fixed, query, document) = encoder.whole_pair(pair.query, pair.document, prompt_name)
    room = encoder.max_length - len(fixed)
    share = max(room // 2, room - len(document[: pair.most_document_tokens]))
    asked = query[:share] if encoder.truncation_side == "right" else query[max(len(query) - share, 0) :]
    rows, is_cut = _chunks(encoder, row, fixed + asked, document, pair)
    return Encoded(rows, is_cut or len(asked) < len(query))


def _chunks(
    encoder: TextEncoder, row: Tensors, fixed: list[int], document: list[int], pair: QueryAndDocument
) -> tuple[list[Tensors], bool]:
    """Also returns whether they leave out some of the document."""
    size = encoder.max_length - len(fixed)
    if size < 1:
        raise InvalidInputError(f"the prompt leaves no room for the document in {encoder.max_length} tokens")
    overlap = min(_OVERLAP, size // 4)
    read = document[: pair.most_document_tokens][: overlap + pair.most_chunks * (size - overlap)]
    return windows(row, fixed, read, size, overlap)[0], len(read) < len(document)
