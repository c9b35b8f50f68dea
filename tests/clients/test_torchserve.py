"""TorchServe's inference API, through the curl commands of its manual."""

import base64
import json
import subprocess

import pytest

from tests.support.pictures import picture, saved


@pytest.fixture
def curl(server, tmp_path):
    (tmp_path / "photo.jpg").write_bytes(photo := saved(picture((1500, 1100), 0)))
    (tmp_path / "photo.b64").write_bytes(base64.encodebytes(photo))
    (tmp_path / "review.txt").write_bytes("\ufeffa good film\r\n".encode())

    def call(path, *arguments):
        command = ["curl", "--silent", "--noproxy", "*", server.url + path, *arguments]
        return json.loads(subprocess.run(command, cwd=tmp_path, capture_output=True, check=True, timeout=60).stdout)

    return call


def by_label(ranking):
    return {each["label"]: pytest.approx(each["score"], abs=1e-5) for each in ranking}


@pytest.mark.parametrize(
    ("version", "arguments"),
    [
        ("", ["-T", "photo.jpg"]),
        ("/1.0", ["-X", "POST", "-T", "photo.jpg"]),
        ("", ["-F", "data=@photo.jpg"]),
        ("", ["--data-binary", "@photo.jpg"]),
        ("", ["--data-urlencode", "data@photo.b64"]),
        ("", ["-T", "photo.b64"]),
    ],
)
def test_an_image_gives_its_best_labels_first(curl, server, tmp_path, version, arguments):
    (native,) = server.http.post("/predict/resnet", content=(tmp_path / "photo.jpg").read_bytes()).json()["predictions"]
    assert list(curl(f"/predictions/resnet{version}", *arguments).items()) == list(by_label(native).items())


@pytest.mark.parametrize(
    "arguments",
    [
        ["-T", "review.txt"],
        ["-d", "a good film"],
        ["-d", "data=a+good%20film"],
        ["-d", "model=bert&data=a+good+film"],
        ["-d", "text=a+good+film"],
        ["-F", "data=a good film"],
        ["-H", "Content-Type: application/json", "-d", '{"text": "a good film"}'],
    ],
)
def test_a_text_gives_every_label_in_the_models_order(curl, server, arguments):
    answer = curl("/predictions/bert", *arguments)
    assert (list(answer), answer) == (["no", "maybe", "yes"], by_label(server.predict("bert", "a good film")[0]))


def test_other_tasks_give_the_native_prediction(curl, server):
    assert curl("/ping") == {"status": "Healthy"}
    assert curl("/predictions/double", "-d", "[1, 2, 3]") == [2, 4, 6]
    assert curl("/predictions/hooked", "-d", '{"width": 1, "height": 2, "depth": 3}')["girth"] == 12
    assert curl("/predictions/answerer", "-F", "question=a", "-F", "context=dog")["answer"] == "dog"
    assert curl("/predictions/embedder", "-d", "[1] a") == pytest.approx(server.predict("embedder", "[1] a")[0])


@pytest.mark.parametrize(
    ("path", "arguments", "code", "cause"),
    [
        ("absent", ["-d", "a"], 404, "no model"),
        ("bert/2.0", ["-d", "a"], 404, "no version"),
        ("headless", ["-d", "a"], 503, "failed to load"),
        ("bert", ["-T", "photo.jpg"], 400, "not UTF-8"),
        ("bert", ["-X", "POST"], 400, "empty"),
        ("resnet", ["-F", "data=@photo.jpg", "-F", "data=@photo.jpg"], 400, "repeats"),
        ("bert", [], 405, "Method Not Allowed"),
    ],
)
def test_errors_have_torchserves_shape(curl, path, arguments, code, cause):
    error = curl(f"/predictions/{path}", *arguments)
    assert (error["code"], error["type"].endswith("Exception")) == (code, True)
    assert cause in error["message"]
