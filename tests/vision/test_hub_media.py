"""Hub models on real files, against their reference. Set TEST_MEDIA_DIR to a folder of photos and 16 kHz mono WAVs."""

import os
import wave
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path

import numpy as np
import pytest
import timm
import transformers

from tests.support.server import serving
from tests.vision.support import timm_scores

FOLDER = os.environ.get("TEST_MEDIA_DIR")
LABELS = ["dog", "cat", "aeroplane", "cup"]

pytestmark = [pytest.mark.hub, pytest.mark.skipif(not FOLDER, reason="TEST_MEDIA_DIR is not set")]


def like(found):
    tolerances = {"score": 1e-3, "box": 1}
    return [
        each | {key: pytest.approx(each[key], abs=most) for key, most in tolerances.items() if key in each}
        for each in found
    ]


def image_pipeline(task, hub_id):
    """As it is without torchvision, whose resizing gives slightly different pixels."""
    processor = transformers.AutoImageProcessor.from_pretrained(hub_id, backend="pil")
    return transformers.pipeline(task, hub_id, device="cpu", image_processor=processor)


def classify(hub_id):
    model, names = timm.create_model(f"hf-hub:{hub_id}", pretrained=True), timm.data.ImageNetInfo()

    def best(file):
        scores, indices = timm_scores(model, file.read_bytes()).topk(5)
        pairs = zip(scores.tolist(), indices.tolist(), strict=True)
        return like({"label": names.index_to_description(index), "score": score} for score, index in pairs)

    return best


def embed(hub_id):
    pipeline = image_pipeline("image-feature-extraction", hub_id)
    return lambda file: pytest.approx(pipeline(str(file), pool=True)[0], abs=1e-3)


def label(hub_id):
    pipeline = image_pipeline("zero-shot-image-classification", hub_id)
    return lambda file: like(pipeline(str(file), candidate_labels=LABELS))


def detect(hub_id):
    pipeline = image_pipeline("object-detection", hub_id)
    return lambda file: like(pipeline(str(file)))


def transcribe(hub_id):
    pipeline = transformers.pipeline("automatic-speech-recognition", hub_id, device="cpu", chunk_length_s=30)

    def text(file):
        with wave.open(str(file)) as sound:
            return pipeline(np.frombuffer(sound.readframes(-1), np.int16).astype(np.float32) / 2**15)

    return text


MODELS = {
    "timm/resnet18.a1_in1k": (classify, [], {}),
    "facebook/dinov2-small": (embed, ["--task", "image-embedding"], {}),
    "google/siglip-base-patch16-224": (label, [], {"candidate_labels": ",".join(LABELS)}),
    "facebook/detr-resnet-50": (detect, [], {}),
    "facebook/wav2vec2-base-960h": (transcribe, [], {}),
}


@lru_cache
def expected_answers(hub_id):
    reference = MODELS[hub_id][0]
    files = [file for file in sorted(Path(FOLDER).iterdir()) if (file.suffix == ".wav") == (reference is transcribe)]
    assert files
    return files, list(map(reference(hub_id), files))


@pytest.mark.parametrize("provider", ["cpu", "openvino"])
@pytest.mark.parametrize("hub_id", MODELS)
def test_alone_and_from_eight_clients(hub_id, provider, cache):
    _, flags, query = MODELS[hub_id]
    files, expected = expected_answers(hub_id)
    long_queue = {"ORTSERVE_MAX_QUEUE_SECONDS": "50"}  # on two cores, eight requests can be over the default
    with serving(hub_id, "--provider", provider, *flags, cache=cache, env=long_queue) as server:

        def send(file):
            response = server.http.post("/predict", content=file.read_bytes(), params=query)
            assert response.status_code == 200, response.text
            return response.json()["predictions"][0]

        assert server.http.get("/models").json()["models"][0]["execution"]["provider"] == provider
        assert list(map(send, files)) == expected
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(send, files * 3)) == expected * 3
