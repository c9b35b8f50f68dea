"""Each encoder-decoder as a tiny generated model, against transformers, on a real server with two workers."""

import io
import json
import re
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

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
from ortserve.bundle.decoder import Options
from ortserve.config.discovery import Selection
from ortserve.config.server import Settings
from ortserve.loading.loader import Loader
from tests.deploy.support import locust
from tests.support import generators, media, tiny
from tests.support.browser import predict
from tests.support.generators import TEXTS, generated
from tests.support.in_process import NoChildren
from tests.support.pictures import picture, saved
from tests.support.saved import refusal
from tests.support.scoring import score
from tests.support.server import error_of, serving

pytestmark = [
    pytest.mark.xdist_group("generating"),
    pytest.mark.usefixtures("own_cache"),
    pytest.mark.filterwarnings("ignore:Using the model-agnostic default", "ignore:Recommended. pip install sacremoses"),
]

MODELS = ("t5", "bart", "marian", "trocr", "whisper")
PHOTOS = [saved(picture((60, 20), seed)) for seed in range(3)]
SOUNDS = [media.speech(seconds, seed) for seed, seconds in enumerate([0.4, 2, 3, 3.01, 11.3])]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generating")
    for name in MODELS:
        tiny.write_model(getattr(generators, name)(folder / name), "source: .")
    return folder


@pytest.fixture(scope="module")
def served(folder, cache):
    with serving(folder, "--provider", "cpu", "--workers", 2, prepared=True, cache=cache) as server:
        assert {each["execution"]["provider"] for each in server.http.get("/models").json()["models"]} == {"cpu"}
        yield server


def answers(server, model, values, **parameters):
    """They must be the same alone, from 8 clients at once, and in one request."""

    def send(values):
        if isinstance(values[0], str):
            return server.predict(model, values, **parameters)
        response = server.http.post(f"/predict/{model}", files=[("file", each) for each in values], params=parameters)
        return response.raise_for_status().json()["predictions"]

    with ThreadPoolExecutor(8) as pool:
        crowded = [each for (each,) in pool.map(send, [[value] for value in values * 3])]
    alone = [send([value])[0] for value in values]
    assert crowded == alone * 3
    assert send(values) == alone
    return alone


def heard_by_generate(folder, samples, timestamps=False, prompt=None, **options):
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder, attn_implementation="eager")
    processor = transformers.WhisperProcessor.from_pretrained(folder)
    is_long = len(samples) > processor.feature_extractor.n_samples
    padding = {"truncation": False, "padding": "longest"} if is_long else {}
    inputs = processor(samples, sampling_rate=16_000, return_tensors="pt", return_attention_mask=True, **padding)
    options |= {"prompt_ids": processor.get_prompt_ids(prompt, return_tensors="pt")} if prompt else {}
    outputs = model.generate(**inputs, return_timestamps=timestamps or is_long, return_segments=True, **options)
    return processor.decode(outputs["sequences"][0], skip_special_tokens=True).strip(), outputs["segments"][0]


def opened_version(folder, cache, **flags):
    loader = Loader(Settings(cache_dir=cache, **flags), children=NoChildren)
    return loader.load(loader.prepare(*Selection([str(folder)]).entries()))


@pytest.mark.parametrize("parameters", [{}, {"num_beams": 4, "max_new_tokens": 35}, {"num_beams": 1}])
@pytest.mark.parametrize("name", ["t5", "bart", "marian"])
def test_texts_are_those_of_generate(served, folder, name, parameters):
    texts = [*TEXTS, ">>fr<< a film </s> <unk> Ünknown  m"]
    expected = generated(folder / name, texts, **parameters)
    assert len({each["text"] for each in expected}) > 2
    assert answers(served, name, texts, **parameters) == expected


def test_an_images_text_is_that_of_generate(served, folder):
    for parameters in ({}, {"num_beams": 2}):
        expected = generated(folder / "trocr", [Image.open(io.BytesIO(each)) for each in PHOTOS], **parameters)
        assert len({each["text"] for each in expected}) > 1
        assert answers(served, "trocr", PHOTOS, **parameters) == expected


def test_an_answer_that_ends_at_the_limit_says_so(served):
    whole = served.post("bart", TEXTS, num_beams=1, max_new_tokens=79).json()
    assert served.post("bart", TEXTS, num_beams=1, max_new_tokens=2).json()["truncated"] == list(range(len(TEXTS)))
    assert len(whole["truncated"]) < len(TEXTS)
    assert "at most 79" in error_of(served.post("bart", "a", max_new_tokens=80), 422)
    assert "do_sample" in error_of(served.post("bart", "a", do_sample=True), 422)


@pytest.mark.parametrize("parameters", [{}, {"language": "German", "translate": True, "prompt": "zoe, we"}])
def test_transcripts_are_those_of_generate(served, folder, parameters):
    options = {"language": "de", "task": "translate", "prompt": "zoe, we"} if parameters else {}
    expected = [{"text": heard_by_generate(folder / "whisper", each, **options)[0]} for each in SOUNDS]
    assert len({each["text"] for each in expected}) > 3
    assert answers(served, "whisper", list(map(media.sound_file, SOUNDS)), **parameters) == expected


def test_times_are_those_of_generate(served, folder):
    text, segments = heard_by_generate(folder / "whisper", SOUNDS[-1], return_token_timestamps=True)
    file = media.sound_file(SOUNDS[-1])
    (by_segment,), (by_word,) = (answers(served, "whisper", [file], timestamps=each) for each in ("segment", "word"))
    assert by_segment["text"] == by_word["text"] == text
    ends = {round(float(each["end"]), 2) for each in segments}
    assert len(by_segment["chunks"]) > 3
    assert {each["end"] for each in by_segment["chunks"]} <= ends | {8.5, 11.3}  # two run on to their windows' ends
    token_times = {round(time, 2) for each in segments for time in each["token_timestamps"].tolist()}
    assert {each[key] for each in by_word["chunks"] for key in ("start", "end")} <= token_times
    assert "".join(each["text"] for each in by_word["chunks"]) == text.replace(" ", "")


def test_openais_client_gets_every_format(served, folder):
    file = media.sound_file(SOUNDS[-1])
    asked, (timed,) = (
        {"model": "whisper", "file": ("a.wav", file)},
        answers(served, "whisper", [file], timestamps="segment"),
    )
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="unused", max_retries=0) as client:
        create = client.audio.transcriptions.create
        assert create(**asked, temperature=0).text == create(**asked, response_format="text") == timed["text"]
        verbose = create(**asked, response_format="verbose_json", timestamp_granularities=["word", "segment"])
        assert [{"text": x.text, "start": x.start, "end": x.end} for x in verbose.segments] == timed["chunks"]
        assert (verbose.duration, len(verbose.words) >= len(verbose.segments)) == (11.3, True)
        assert create(**asked, response_format="verbose_json", language="de-AT").language == "german"
        assert create(**asked, response_format="srt").count(" --> ") == len(timed["chunks"])
        assert create(**asked, response_format="vtt").startswith("WEBVTT\n\n00:00:00.")
        expected, _ = heard_by_generate(folder / "whisper", SOUNDS[-1], task="translate", prompt="we")
        with pytest.deprecated_call():
            assert client.audio.translations.create(**asked, prompt="we").text == expected
        for options, cause in (
            ({"language": "xx"}, "it knows de, en"),
            ({"temperature": 0.5}, "only 0"),
            ({"timestamp_granularities": ["word"]}, "verbose_json"),
            ({"response_format": "diarized_json"}, "response_format"),
        ):
            with pytest.raises(openai.BadRequestError, match=cause):
                create(**asked | options)


def test_other_clients_carry_each_task(served):
    def client(model):
        return InferenceClient(f"{served.url}/hf/{model}", token="unused")

    file = media.sound_file(SOUNDS[1])
    (timed,), (text,) = answers(served, "whisper", [file], timestamps="segment"), served.predict("bart", "a cat")
    heard = client("whisper").automatic_speech_recognition(file, extra_body={"return_timestamps": True})
    assert [each.timestamp for each in heard.chunks] == [[each["start"], each["end"]] for each in timed["chunks"]]
    assert client("bart").summarization("a cat").summary_text == text["text"]
    assert client("bart").translation("a cat").translation_text == text["text"]
    assert client("trocr").image_to_text(PHOTOS[0]).generated_text == answers(served, "trocr", PHOTOS[:1])[0]["text"]
    tensor = triton.InferInput("audio", [1, 1], "BYTES").set_data_from_numpy(np.array([[file]], object))
    with triton.InferenceServerClient(served.url.removeprefix("http://")) as by_triton:
        result = by_triton.infer("whisper", [tensor], parameters={"timestamps": "segment"})
    assert json.loads(result.as_numpy("chunks")[0, 0]) == timed["chunks"]


def test_the_console_shows_texts_and_a_transcript_that_follows_the_player(served, page):
    def upload(model, content):
        page.goto(f"{served.url}/#{model}")
        expect(page.locator("#curl")).to_contain_text(f"/predict/{model}")
        page.locator("input[type=file]").set_input_files({"name": "a.wav", "mimeType": "", "buffer": content})
        return page.locator("#result")

    expect(predict(page, served, "t5", Text="a cat")).to_contain_text(served.predict("t5", "a cat")[0]["text"])
    expect(predict(page, served, "bart", Text="a cat", Most="2")).to_contain_text("ended at the limit")
    expect(upload("trocr", PHOTOS[0])).to_contain_text(answers(served, "trocr", PHOTOS[:1])[0]["text"])
    chunks = answers(served, "whisper", [file := media.sound_file(SOUNDS[-1])], timestamps="segment")[0]["chunks"]
    lines = upload("whisper", file).locator(".transcript button")
    expect(lines.locator("span")).to_have_text([each["text"] for each in chunks])
    page.locator("audio").evaluate("(player, time) => { player.currentTime = time; }", chunks[2]["start"] + 0.01)
    expect(lines.nth(2)).to_have_attribute("aria-current", "true")


def test_locust_loads_every_model(served, tmp_path):
    before = {name: served.metric("ortserve_requests_total", model=name, status="200") for name in MODELS}
    assert locust(tmp_path, served.url, "--max-p99-ms", 20000, "--run-time", 8, env={})[0] == 0
    assert all(served.metric("ortserve_requests_total", model=name, status="200") > before[name] for name in before)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_no_bit_of_a_score_depends_on_the_other_sequences(folder, cache, precision):
    (folder / "bart/model.yaml").write_text("source: .\naccuracy: {same_label: 0.01}")
    version = opened_version(folder / "bart", cache, provider="cpu", precision=precision)
    generator = version.executor.main_queue._engine
    rows = [version.task.encode(each, version.task.parameters()).rows[0] for each in TEXTS]
    probe = rows[0] | Options(0).with_start([2, *range(10, 50)])
    (alone,), loop, ended = generator.run([probe]), generator.new_loop(), {}
    for number in range(50):  # others come and go, so its slot and the caches' lengths change
        if number in (0, 3, 9, 20):
            loop.join([number], [probe if number == 3 else rows[-1 - number % 3]], False)
        ended |= loop.step(False) if 3 not in ended else {}
    version.pipeline.close()
    np.testing.assert_array_equal(ended[3]["logits"], alone["logits"])
    accuracy = version.executor.main.plan.winner.accuracy
    assert accuracy is None if precision == "fp32" else 0.3 < accuracy.same_token < 1


def test_int8_outside_the_budget_is_refused(folder, cache):
    (folder / "bart/model.yaml").write_text("source: .\naccuracy: {same_label: 1}")
    with pytest.raises(ortserve.OrtserveError, match="the same tokens"):
        opened_version(folder / "bart", cache, provider="cpu", precision="int8")


@pytest.mark.parametrize(
    ("options", "config"),
    [
        ({"provider": "torch"}, ""),
        ({"provider": "cpu"}, "buckets: {batch: [1, 4], length: [16]}"),
        pytest.param({"provider": "openvino"}, "", marks=pytest.mark.openvino),
        *(
            pytest.param({"provider": provider, "backend": "GPU", "precision": "fp32"}, "", marks=marker)
            for provider, marker in (("webgpu", pytest.mark.webgpu), ("cuda", pytest.mark.gpu))
        ),
    ],
)
def test_other_ways_to_run_give_the_same_texts(folder, options, config):
    (folder / "bart/model.yaml").write_text(f"source: .\n{config}")
    with ortserve.load(folder / "bart", **options) as model:
        assert model.predict(TEXTS) == generated(folder / "bart", TEXTS)


def test_scoring_shows_its_progress_within_a_long_recording(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sounds").mkdir()
    (tmp_path / "sounds/talk.wav").write_bytes(media.sound_file(SOUNDS[-1]))
    with (
        mock.patch("ortserve.cli.predict.log") as log,
        mock.patch("ortserve.cli.predict._LOG_EVERY_S", -1),
        ThreadPoolExecutor(1) as pool,  # the browser of this file's other tests keeps an event loop in this thread
    ):
        status, _, rows = pool.submit(score, folder / "whisper", "sounds", "--provider", "cpu").result()
    lines = [each.args[1] for each in log.info.call_args_list]
    assert (status, len(rows)) == (0, 1)
    assert any(re.fullmatch(r"'talk.wav': 0:00:0[1-9] of 0:00:11", line) for line in lines), lines


def test_model_yaml_replaces_saved_settings(tmp_path):
    folder = generators.bart(tmp_path, do_sample=True)
    assert "do_sample=True" in refusal(folder)
    tiny.write_model(folder, "source: .\ngeneration: {do_sample: false, max_new_tokens: 6}\nprompts: {a: 'we '}")
    with ortserve.load(folder, provider="torch") as model:
        assert model.predict("cat", prompt_name="a") == generated(folder, ["we cat"], do_sample=False, max_new_tokens=6)


@pytest.mark.parametrize("name", ["parakeet", "w2v_bert"])
def test_a_ctc_model_that_reads_a_spectrogram(tmp_path, name):
    reference = transformers.pipeline("automatic-speech-recognition", str(getattr(media, name)(tmp_path)))
    sounds = [media.speech(seconds, seed) for seed, seconds in enumerate([0.5, 2.013, 7])]
    with torch.no_grad():
        expected = [reference(each)["text"].strip() for each in sounds]
    assert len(set(expected)) == len(sounds)
    with ortserve.load(tmp_path, provider="cpu") as model:
        heard = model.predict(list(map(media.sound_file, sounds)), timestamps="word")
    assert [each["text"] for each in heard] == expected
    assert [word["text"] for word in heard[-1]["chunks"]] == expected[-1].split()
    assert 6 < heard[-1]["chunks"][-1]["end"] < 7.2
