"""A long document as several rows, so that a reranker reads more than its start."""

from bisect import bisect_left
from itertools import accumulate

from ortserve.errors import InvalidInputError
from ortserve.runtime.session import Tensors
from ortserve.tasks.common.base import QueryAndDocument
from ortserve.tasks.common.prompts import ChatTemplate
from ortserve.tasks.common.text import TextEncoder, positions_by_text, windows
from ortserve.tasks.common.values import Encoded

_OVERLAP = 128  # tokens that a window shares with the next; at most a quarter of it


def pair_in_chunks(encoder: TextEncoder, pair: QueryAndDocument, prompt_name: str | None) -> Encoded:
    """Encodes a pair as rows that each hold the query. As in truncation, a long query gets at least half the room."""
    if pair.most_chunks == 1:
        return encoder.encode(pair.query, pair.document, pair.most_document_tokens, prompt_name)
    prompt = encoder.prompt(prompt_name)
    if prompt.template:
        row, (fixed, query, document) = _in_template(encoder, prompt.template, pair.query, pair.document)
    else:
        row = encoder.row(encoding := encoder.tokenize(pair.query, pair.document, prefix=prompt.text))
        fixed, query, document = positions_by_text(encoding)
    room = max(encoder.max_length - len(fixed), 0)
    share = max(room // 2, room - len(document[: pair.most_document_tokens]))
    asked = query[:share] if encoder.truncation_side == "right" else query[max(len(query) - share, 0) :]
    encoded = _chunks(encoder, row, fixed + asked, document, pair)
    encoded.truncated |= len(asked) < len(query)
    return encoded


def document_in_chunks(encoder: TextEncoder, pair: QueryAndDocument) -> Encoded:
    """Encodes only the document, for a model that encodes the query separately. Each row holds the prompt."""
    if pair.most_chunks == 1 and not pair.most_document_tokens:
        return encoder.encode(pair.document)
    prompt = encoder.prompt(None)
    if prompt.template:
        row, (fixed, document, _) = _in_template(encoder, prompt.template, pair.document)
        return _chunks(encoder, row, fixed, document, pair)
    encoding = encoder.tokenize(pair.document, offsets=True, prefix=prompt.text)
    special, text, _ = positions_by_text(encoding)
    offsets = encoding.offsets
    in_prompt = sum(offsets[position][1] <= len(prompt.text) for position in text)
    return _chunks(encoder, encoder.row(encoding), special + text[:in_prompt], text[in_prompt:], pair)


def _in_template(encoder: TextEncoder, template: ChatTemplate, *texts: str) -> tuple[Tensors, list[list[int]]]:
    """A row that is not cut, and the positions of the template's own tokens, of the first text and of the second."""
    encoder.require_size(*texts)
    pieces = template.pieces(*texts)
    encoding = encoder.tokenizer.encode_batch(["".join(pieces)], add_special_tokens=False)[0]
    piece_ends = list(accumulate(map(len, pieces)))
    positions: list[list[int]] = [[], [], []]
    for position, (_, end) in enumerate(encoding.offsets):
        part = template.parts[bisect_left(piece_ends, end)]
        positions[0 if isinstance(part, str) else 1 + part].append(position)
    return encoder.row(encoding), positions


def _chunks(
    encoder: TextEncoder, row: Tensors, fixed: list[int], document: list[int], pair: QueryAndDocument
) -> Encoded:
    if len(fixed) + bool(document) > encoder.max_length:
        raise InvalidInputError(f"the prompt leaves no room for the document in {encoder.max_length} tokens")
    size = max(encoder.max_length - len(fixed), 1)
    overlap = min(_OVERLAP, size // 4)
    read = document[: pair.most_document_tokens][: overlap + pair.most_chunks * (size - overlap)]
    return Encoded(windows(row, fixed, read, size, overlap)[0], len(read) < len(document))
