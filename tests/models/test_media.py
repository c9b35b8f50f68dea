"""Each task of images and sound on a tiny generated model, against transformers' pipeline, on a real server."""

import base64
import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
import transformers
import tritonclient.http as triton
from huggingface_hub import InferenceClient
from PIL import Image
from playwright.sync_api import expect

import ortserve
from tests.deploy.support import locust
from tests.support import media, tiny
from tests.support.browser import predict
from tests.support.devices import is_present
from tests.support.pictures import picture, saved, scores
from tests.support.server import error_of, serving, wait_until

pytestmark = [pytest.mark.xdist_group("media"), pytest.mark.usefixtures("own_cache")]

SIZES = [(640, 427), (301, 500), (96, 200), (225, 224), (640, 427), (900, 200)]
PHOTOS = [saved(picture(size, seed)) for seed, size in enumerate(SIZES)]
LABELS = ["a dog", "The cat!", "we"]
MODELS = {
    "backbone": media.backbone,
    "clip": media.clip,
    "siglip": media.siglip,
    "detr": media.detr,
    "yolos": media.yolos,
    "rt_detr": media.rt_detr,
    "transcriber": media.transcriber,
    "sounds": media.sound_classifier,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    for name, save in MODELS.items():
        tiny.write_model(save(folder / name), "source: .")
    labels = dict(enumerate(["contradiction", "neutral", "ENTAILMENT"]))
    options = {"id2label": labels, "label2id": {label: index for index, label in labels.items()}}
    tokenizer = tiny.wordpiece_tokenizer(model_max_length=48)
    tiny.save_text_model(folder / "nli", transformers.BertForSequenceClassification, tokenizer, **options)
    return folder


@pytest.fixture(scope="module", params=["cpu", "openvino"])
def served(request, folder, cache):
    if not is_present(request.param, "CPU"):
        pytest.skip(f"there is no {request.param} provider")
    with serving(folder, "--provider", request.param, prepared=True, cache=cache) as server:
        assert {each["execution"]["provider"] for each in server.http.get("/models").json()["models"]} == {
            request.param
        }
        yield server


def pipeline(task, folder):
    return transformers.pipeline(task, str(folder), device="cpu")


def opened(file):
    return Image.open(io.BytesIO(file))


def answers(server, model, files, **query):
    """They must be the same alone, from 8 clients at once, and in one request."""

    def send(file):
        response = server.http.post(f"/predict/{model}", content=file, params=query)
        assert response.status_code == 200, response.text
        return response.json()["predictions"][0]

    with ThreadPoolExecutor(8) as pool:
        crowded = list(pool.map(send, files * 3))[-len(files) :]
    together = server.http.post(f"/predict/{model}", files=[("file", each) for each in files], params=query)
    return [list(map(send, files)), crowded, together.json()["predictions"]]


def like_objects(expected):
    return [
        each | {"score": pytest.approx(each["score"], abs=1e-3), "box": pytest.approx(each["box"], abs=1)}
        for each in expected
    ]


def test_image_embeddings_are_at_the_processors_size(served, folder):
    expected = pipeline("image-feature-extraction", folder / "backbone")(list(map(opened, PHOTOS)), pool=True)
    np.testing.assert_allclose(answers(served, "backbone", PHOTOS), [np.squeeze(expected)] * 3, atol=1e-4)
    assert served.status("backbone")["inputs"][0]["shape"] == [3, 28, 28]


@pytest.mark.parametrize("name", ["detr", "yolos", "rt_detr"])
def test_boxes_do_not_depend_on_other_images(served, folder, name):
    expected = pipeline("object-detection", folder / name)(list(map(opened, PHOTOS)), threshold=0.1)
    assert all(expected)
    assert answers(served, name, PHOTOS, threshold=0.1) == [list(map(like_objects, expected))] * 3
    assert served.predict(name, base64.b64encode(PHOTOS[0]).decode(), threshold=1) == [[]]


def test_boxes_are_in_the_upright_photo(served):
    upright, exif = picture((300, 200)), Image.Exif()
    exif[0x0112] = 6
    files = [saved(upright), saved(upright.transpose(Image.Transpose.ROTATE_90), exif=exif)]
    first, second = answers(served, "detr", files, threshold=0)[0]
    assert first == second
    assert "too thin" in error_of(served.http.post("/predict/detr", content=saved(picture((9000, 2)))), 422)


@pytest.mark.parametrize("name", ["clip", "siglip"])
def test_zero_shot_labels_and_vectors(served, folder, name):
    reference = pipeline("zero-shot-image-classification", folder / name)
    for options in ({}, {"hypothesis_template": "it is {}"}):
        expected = [scores(reference(opened(each), candidate_labels=LABELS, **options)) for each in PHOTOS]
        for found in answers(served, name, PHOTOS, candidate_labels=LABELS, **options):
            assert list(map(scores, found)) == [pytest.approx(each, abs=1e-4) for each in expected]
    tokens = reference.tokenizer(tiny.TEXTS, padding="max_length", truncation=True, return_tensors="pt")
    with torch.no_grad():
        outputs = reference.model(**tokens, **reference.image_processor(opened(PHOTOS[0]), return_tensors="pt"))
    photo = base64.b64encode(PHOTOS[0]).decode()
    vectors = served.predict(name, [{"image": photo}, *({"text": each} for each in tiny.TEXTS)])
    np.testing.assert_allclose(vectors, torch.cat([outputs.image_embeds, outputs.text_embeds]), atol=1e-4)
    by_openai = served.http.post("/v1/embeddings", json={"model": name, "input": [photo, tiny.TEXTS[0]]}).json()["data"]
    np.testing.assert_allclose([each["embedding"] for each in by_openai], vectors[:2], atol=1e-5)


def test_a_label_runs_only_once(served):
    def rows_run(labels):
        before = served.metric("ortserve_batch_size_sum", model="clip")
        served.predict("clip", [base64.b64encode(PHOTOS[0]).decode()] * 2, candidate_labels=labels)
        return served.metric("ortserve_batch_size_sum", model="clip") - before

    assert [rows_run(["x", "y", "z"]), rows_run("z, x"), rows_run(["x", "new"])] == [5, 2, 3]


@pytest.mark.parametrize("options", [{}, {"multi_label": True}, {"hypothesis_template": "a {} film"}])
@pytest.mark.parametrize("labels", [LABELS, ["good"]])
def test_zero_shot_text(served, folder, labels, options):
    texts = ["the film was very good", "good bad " * 400, "a,b," * 9000]
    expected = pipeline("zero-shot-classification", folder / "nli")(texts, labels, **options)
    response = served.post("nli", texts, candidate_labels=labels, **options).json()
    assert list(map(scores, response["predictions"])) == [
        pytest.approx(dict(zip(each["labels"], each["scores"], strict=True)), abs=1e-4) for each in expected
    ]
    assert response["truncated"] == [1, 2]


def test_transcripts_of_short_and_long_recordings(served, folder):
    sounds = [media.speech(seconds, seed) for seed, seconds in enumerate([0.4, 3, 3, 30, 30.01, 50, 131.7])]
    expected = pipeline("automatic-speech-recognition", folder / "transcriber")(sounds, chunk_length_s=30)
    assert len({each["text"] for each in expected}) == len(sounds)
    assert answers(served, "transcriber", list(map(media.sound_file, sounds))) == [expected] * 3


def test_words_have_the_pipelines_times(served, folder):
    sounds = [media.speech(3), media.speech(50, 1)]
    reference = pipeline("automatic-speech-recognition", folder / "transcriber")
    expected = [each["chunks"] for each in reference(sounds, chunk_length_s=30, return_timestamps="word")]
    for found in answers(served, "transcriber", list(map(media.sound_file, sounds)), timestamps="word"):
        assert [
            [{"text": x["text"], "timestamp": (x["start"], x["end"])} for x in each["chunks"]] for each in found
        ] == expected
    assert "only Whisper" in error_of(served.http.post("/predict/transcriber?language=de", content=b"a"), 422)


def test_a_long_recording_takes_no_more_memory_than_a_short_one(folder, cache):
    env = {"ORTSERVE_MAX_QUEUE_BYTES": str(24 * 2**20), "ORTSERVE_MAX_AUDIO_SECONDS": "3700"}
    with serving(folder / "transcriber", "--provider", "cpu", prepared=True, cache=cache, env=env) as server:

        def peak_mb_after(seconds):
            file = media.sound_file(np.zeros(seconds * 8000, np.float32), "flac", "flac", 8000)
            response = server.http.post("/predict", content=file)
            with open(f"/proc/{server.process.pid}/status") as status:
                return response, next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024

        (_, short), (answer, long), (refused, _) = map(peak_mb_after, (600, 3600, 3800))
    assert answer.status_code == 200
    assert long < short + 60  # its samples alone are 230 MB
    assert "max_audio_seconds" in error_of(refused, 413)


def test_labels_of_sounds(served, folder):
    reference, sounds = pipeline("audio-classification", folder / "sounds"), [media.speech(each) for each in (1, 1, 7)]
    for found in answers(served, "sounds", list(map(media.sound_file, sounds))):
        assert list(map(scores, found)) == [pytest.approx(scores(reference(each)), abs=1e-4) for each in sounds]
    long = media.speech(50)
    with torch.no_grad():
        logits = sum(reference.model(torch.tensor(each)[None]).logits[0] for each in (long[:480_000], long[320_000:]))
    expected = dict(zip(["cat", "dog", "<b>"], (logits / 2).softmax(0).tolist(), strict=True))
    assert scores(answers(served, "sounds", [media.sound_file(long)])[0][0]) == pytest.approx(expected, abs=1e-4)


def test_tritons_client_carries_each_task(served):
    def infer(model, name, value, **parameters):
        tensor = triton.InferInput(name, [1, 1], "BYTES").set_data_from_numpy(np.array([[value]], object))
        return client.infer(model, [tensor], parameters=parameters or None).as_numpy

    client, sound = triton.InferenceServerClient(served.url.removeprefix("http://")), media.sound_file(media.speech(1))
    ((heard,), (vector,)) = answers(served, "transcriber", [sound])[0], answers(served, "backbone", PHOTOS[:1])[0]
    assert infer("transcriber", "audio", sound)("text").tolist() == [[heard["text"].encode()]]
    assert infer("sounds", "audio", base64.b64encode(sound))("score").shape == (1, 3)
    np.testing.assert_allclose(infer("backbone", "image", PHOTOS[0])("embedding"), [vector], atol=1e-5)
    assert infer("detr", "image", PHOTOS[0], threshold=1)("objects").tolist() == [[b"[]"]]
    np.testing.assert_allclose(
        infer("clip", "text", "é")("embedding"), served.predict("clip", {"text": "é"}), atol=1e-5
    )
    for model, name, value in (("clip", "image", PHOTOS[0]), ("nli", "text", "good")):
        assert set(infer(model, name, value, candidate_labels="dog, cat")("label")[0]) == {b"dog", b"cat"}


def test_inference_client_carries_each_task(served, folder):
    def client(model):
        return InferenceClient(f"{served.url}/hf/{model}", token="unused")

    def like(ranking):
        return pytest.approx(scores(ranking), abs=1e-4)

    photo, sound = opened(PHOTOS[0]), media.speech(1)
    found = client("detr").object_detection(PHOTOS[0], threshold=0.1)
    assert [{"label": x.label, "score": x.score, "box": dict(x.box)} for x in found] == like_objects(
        pipeline("object-detection", folder / "detr")(photo, threshold=0.1)
    )
    expected = pipeline("zero-shot-image-classification", folder / "clip")(photo, candidate_labels=LABELS)
    assert scores(client("clip").zero_shot_image_classification(PHOTOS[0], LABELS)) == like(expected)
    assert client("clip").feature_extraction(["a dog", "we"]).shape == (2, 8)
    expected = pipeline("zero-shot-classification", folder / "nli")("good", LABELS, multi_label=True)
    found = client("nli").zero_shot_classification("good", LABELS, multi_label=True)
    assert ([x.label for x in found], [x.score for x in found]) == (
        expected["labels"],
        pytest.approx(expected["scores"], abs=1e-4),
    )
    for options in ({}, {"top_k": 2, "function_to_apply": "sigmoid"}):
        expected = pipeline("audio-classification", folder / "sounds")(sound, **options)
        assert scores(client("sounds").audio_classification(media.sound_file(sound), **options)) == like(expected)
    expected = pipeline("automatic-speech-recognition", folder / "transcriber")(sound)
    assert client("transcriber").automatic_speech_recognition(media.sound_file(sound)).text == expected["text"]


def test_openais_transcriptions(served, folder):
    expected = pipeline("automatic-speech-recognition", folder / "transcriber")(sound := media.speech(2))["text"]
    asked = {"model": "transcriber", "file": ("a.wav", media.sound_file(sound))}
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="unused", max_retries=0) as client:
        create = client.audio.transcriptions.create
        assert create(**asked, language="en", temperature=0, prompt="names").text == expected
        assert create(**asked, response_format="text") == expected
        assert create(**asked, response_format="srt").split("\n")[2].split()[0] == expected.split()[0]
        with pytest.raises(openai.BadRequestError, match="translates"), pytest.deprecated_call():
            client.audio.translations.create(**asked)
        for options, cause in (
            ({"stream": True}, "stream"),
            ({"model": "sounds"}, "not a speech recognition model"),
            ({"file": ("a.wav", b"%PDF\0")}, "WAV"),
        ):
            with pytest.raises(openai.BadRequestError, match=cause):
                create(**asked | options)


def test_torchserves_boxes_are_corners_under_their_label(served):
    objects = sorted(answers(served, "rt_detr", PHOTOS[:1])[0][0], key=lambda each: -each["score"])
    assert objects
    assert served.http.put("/predictions/rt_detr", content=PHOTOS[0]).json() == [
        {x["label"]: [x["box"][key] for key in ("xmin", "ymin", "xmax", "ymax")], "score": pytest.approx(x["score"])}
        for x in objects
    ]


def test_torchserves_route_gives_every_candidate_label(served):
    assert served.http.post("/predictions/nli?candidate_labels=a,b,c,d,e", content="good").json().keys() == set("abcde")


def test_bad_files_and_labels_are_explained(served):
    for model, formats in (("detr", "JPEG, PNG"), ("transcriber", "WAV, FLAC, MP3, OGG, M4A or WebM")):
        assert formats in (message := error_of(served.http.post(f"/predict/{model}", content=b"%PDF-1.7\0"), 415))
        assert "JSON" not in message
    photo = served.status("clip")["example"]
    assert "{} once" in error_of(served.post("clip", photo, candidate_labels=LABELS, hypothesis_template="{0.x}"), 422)
    assert "does not apply" in error_of(served.post("nli", "good", candidate_labels=LABELS, prompt_name="query"), 422)
    assert "needs SigLIP" in error_of(served.post("clip", photo, candidate_labels=LABELS, multi_label=True), 422)
    assert "77 tokens" in error_of(served.post("clip", photo, candidate_labels=["a" * 99]), 422)
    assert "for images" in error_of(served.post("clip", {"text": "a"}, candidate_labels=LABELS), 422)
    assert "either" in error_of(served.post("clip", photo | {"text": "a"}), 422)


def test_the_console_shows_boxes_transcripts_and_own_labels(served, page):
    def upload(model, name, content, labels=None):
        page.goto(f"{served.url}/#{model}")
        expect(page.locator("#curl")).to_contain_text(f"/predict/{model}")
        if labels:
            page.get_by_label("Your own labels").fill(labels)
        page.locator("input[type=file]").set_input_files({"name": name, "mimeType": "", "buffer": content})
        return page.locator("#result")

    objects, sound = answers(served, "rt_detr", PHOTOS[:1])[0][0], media.sound_file(media.speech(1))
    assert objects
    expect(upload("rt_detr", "a.png", PHOTOS[0]).locator(".boxes small")).to_have_text([x["label"] for x in objects])
    heard = answers(served, "transcriber", [sound], timestamps="segment")[0][0]["chunks"]
    expect(upload("transcriber", "a.wav", sound)).to_contain_text(heard[0]["text"])
    wait_until(lambda: page.locator("#result audio").evaluate("player => player.duration") == 1)
    expect(upload("clip", "a.png", PHOTOS[0], "dog, cat").locator(".bar")).to_have_count(2)
    expect(predict(page, served, "siglip", Texts="a dog")).to_contain_text("16 dimensions")
    expect(upload("siglip", "a.png", PHOTOS[0]).locator("td:first-child")).to_have_text(["1. a.png", "2. a dog"])
    page.get_by_role("link", name="backbone").click()
    page.locator("#curl", has_text="/predict/backbone").wait_for()
    page.locator("input[type=file]").set_input_files([{"name": x, "mimeType": "", "buffer": PHOTOS[0]} for x in "ab"])
    expect(page.locator(".shaded")).to_have_text(["1.00"] * 4)
    expect(predict(page, served, "nli", Your="x, y").locator(".bar")).to_have_count(2)


def test_locust_loads_every_model(served, tmp_path):
    before = {name: served.metric("ortserve_requests_total", model=name, status="200") for name in [*MODELS, "nli"]}
    flags = ("--max-p99-ms", 20000, "--run-time", 12)  # making the pictures and sounds takes the first seconds
    assert locust(tmp_path, served.url, *flags, env={})[0] == 0
    assert all(served.metric("ortserve_requests_total", model=name, status="200") > before[name] for name in before)


def test_a_weight_that_only_training_uses_may_be_missing(tmp_path):
    import safetensors.torch

    weights = safetensors.torch.load_file(file := media.transcriber(tmp_path) / "model.safetensors")
    del weights["wav2vec2.masked_spec_embed"]
    safetensors.torch.save_file(weights, file)
    with ortserve.load(tmp_path, provider="torch") as model:
        sound = media.speech(2)
        assert model.predict(media.sound_file(sound)) == [pipeline("automatic-speech-recognition", tmp_path)(sound)]


def test_a_speech_model_with_an_adapter(tmp_path):
    folder = media.transcriber(tmp_path, add_adapter=True, num_adapter_layers=2)
    reference, short, long = pipeline("automatic-speech-recognition", folder), media.speech(3), media.speech(50)
    with torch.no_grad():  # two windows of 30 s, each of which answers up to the middle of their overlap
        first, second = (
            reference.model(torch.tensor((x - x.mean()) / x.std())[None]).logits[0]
            for x in (long[:480_000], long[321_280:])
        )
    tokens = torch.cat([first[:313], second[62:]]).argmax(-1)
    with ortserve.load(folder, provider="cpu") as model:
        heard = model.predict([media.sound_file(short), media.sound_file(long)])
    assert heard == [reference(short), {"text": reference.tokenizer.decode(tokens)}]
