"""What to send each kind of model, and whether an answer is right. Needs only the standard library."""

import base64
import io
import math
import random
import struct
import wave
import zlib
from pathlib import Path

_WORDS = "the a film meal service was is not very rather good dull warm slow and but we they liked expected".split()  # noqa: SIM905
_LABELS = ["food", "a film", "an animal"]
_PARAMETERS = {"transcript": {"timestamps": "segment"}, "text": {"num_beams": 2}}
_FILE_FORMS = {"image": "image", "image-or-text": "image", "audio": "audio"}
_SUFFIXES = {
    "image": (".jpg", ".jpeg", ".png", ".webp", ".heic"),
    "audio": (".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".webm"),
}
_TOLERANCE = 0.02  # leaves room for FP16
_DIFFERS = "the answer differs from an earlier one to the same input"
_PNG = b"\x89PNG\r\n\x1a\n"


def kind_of(model: dict) -> str:
    """The --traffic that a ready model belongs to."""
    if kind := _FILE_FORMS.get(model["view"]["form"]):
        return kind
    return "text" if model["max_length"] else "tensor"


def may_be_of(model: dict, kind: str) -> bool:
    """Whether a listed model may belong to this --traffic. Of one that is unloaded, less is known."""
    if model["state"] == "unloaded":
        files = model["view"] and _FILE_FORMS.get(model["view"]["form"])
        return kind == "mixed" or not model["view"] or files == (kind if kind in _SUFFIXES else None)
    return model["state"] == "ready" and kind in ("mixed", kind_of(model))


def bodies_for(model: dict, example: object, texts: str, images: str, sounds: str) -> list[dict]:
    """`model` is from GET /models. The last three are paths, or empty. Half have a task's usual parameters."""
    folder = {"image": images, "audio": sounds}.get(kind_of(model), "")
    bodies = [{"inputs": each} for each in _inputs_for(model, example, texts, folder)]
    view = model["view"]
    parameters = {"candidate_labels": _LABELS} if view.get("takes_labels") else _PARAMETERS.get(view["result"])
    return bodies + [each | {"parameters": parameters} for each in bodies if parameters]


def _inputs_for(model: dict, example: object, texts: str, folder: str) -> list:
    kind, chance = kind_of(model), random.Random(0)
    is_own_form = model["hooks"] or model["view"]["form"] == "example"
    if is_own_form or kind == "tensor" or (kind == "text" and isinstance(example, dict)):
        return [] if example is None else [example]  # a hooks.py or a chain may have none
    if kind == "text" and texts:
        return [line for line in Path(texts).read_text("utf-8-sig").split("\n") if line.strip()]
    if kind == "text":
        return [" ".join(chance.choices(_WORDS, k=chance.randint(5, 40))) for _ in range(200)]
    if folder:
        contents = [x.read_bytes() for x in sorted(Path(folder).rglob("*")) if x.suffix.lower() in _SUFFIXES[kind]]
    else:
        contents = [_png(chance) if kind == "image" else _wav(chance) for _ in range(8)]
    return [base64.b64encode(data).decode() for data in contents]


class Checker:
    """An answer must have its task's form, and agree with the same version's first answer to the same input."""

    def __init__(self) -> None:
        self._first = {}

    def problem(self, view: dict, number: int, answer: dict) -> str | None:
        if len(answer["predictions"]) != 1:
            return "expected one prediction"
        (prediction,) = answer["predictions"]
        starts = [each["start"] for each in prediction.get("chunks", ())] if view["result"] == "transcript" else []
        if starts != sorted(starts):
            return "the transcript's chunks are not in order"
        is_ranking = view["result"] == "ranking" or (view.get("takes_labels") and isinstance(prediction[0], dict))
        if is_ranking:
            scores = [each["score"] for each in prediction]
            if not scores or scores != sorted(scores, reverse=True):
                return "the labels are not best first"
            prediction = {each[view["label_key"]]: each["score"] for each in prediction}
        steps = frozenset((step["model"], step["version"]) for step in answer.get("steps") or ())
        key = (answer["model"], answer["version"], steps, number)
        if view["result"] == "masks":
            return self._problem_with_masks(key, prediction)
        first = self._first.setdefault(key, prediction)
        if is_ranking:  # a near tie may change which label comes last
            label = next(iter(first))
            first, prediction = first[label], prediction.get(label)
        return None if _close(first, prediction) else _DIFFERS

    def _problem_with_masks(self, key: tuple, segments: list[dict]) -> str | None:
        """Their pixels are not compared: rounding moves edges, and may add or remove a small segment."""
        heads = {segment["mask"][:32] for segment in segments}  # a PNG's signature, width and height
        if len(heads) != 1 or not base64.b64decode(head := heads.pop()).startswith(_PNG):
            return "the masks are not PNGs of one size"
        labels = {segment["label"] for segment in segments}
        first_head, first_labels = self._first.setdefault(key, (head, labels))
        return None if head == first_head and labels & first_labels else _DIFFERS


def _close(first, second) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_close(first[key], second[key]) for key in first)
    if isinstance(first, list) and isinstance(second, list):
        return first == second or (len(first) == len(second) and all(map(_close, first, second)))
    numbers = isinstance(first, int | float) and isinstance(second, int | float)
    return math.isclose(first, second, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE) if numbers else first == second


def _png(chance: random.Random) -> bytes:
    """640 by 480, in coloured blocks."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    bands = [(b"\0" + b"".join(chance.randbytes(3) * 20 for _ in range(32))) * 20 for _ in range(24)]
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 640, 480, 8, 2, 0, 0, 0))
    return _PNG + header + chunk(b"IDAT", zlib.compress(b"".join(bands))) + chunk(b"IEND", b"")


def _wav(chance: random.Random) -> bytes:
    """Three to seven seconds of notes."""
    pitches = [chance.uniform(0.05, 0.4) for _ in range(chance.randint(12, 28))]
    samples = [int(9000 * math.sin(pitch * step)) for pitch in pitches for step in range(4000)]
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 16_000, 0, "NONE", ""))
        sound.writeframes(struct.pack(f"<{len(samples)}h", *samples))
    return file.getvalue()
