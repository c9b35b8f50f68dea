"""Hooks with files, parameters and bytes; and edits of them, which convert nothing."""

import base64
import shutil
import sys

import pytest

import ortserve
from ortserve.cli.export import export_model
from ortserve.config.discovery import Selection
from tests.support import tiny
from tests.support.in_process import built_here
from tests.support.pictures import picture, saved
from tests.support.saved import refusal
from tests.support.server import error_of
from tests.support.service import service_for

pytestmark = pytest.mark.usefixtures("own_cache")

WITH_FILES = """
from pathlib import Path
import helpers.words
from helpers import words

def decode(row):
    return words.PREFIX + str(int(row[0]) * int(Path(__file__).with_name("scale.txt").read_text()))
"""
WITH_PARAMETERS = """
import pydantic

class Parameters(pydantic.BaseModel):
    gain: float = pydantic.Field(1, gt=0)
    tags: list[str] = []

    @pydantic.field_validator("gain")
    @classmethod
    def doubled(cls, gain):
        return 2 * gain

def encode(value, *, parameters):
    return [parameters.gain] * 3

def decode(row, value, *, parameters):
    return {"first": row[0], "tags": parameters.tags} if isinstance(value, int) else {1, 2} if value == "set" else value
"""


def model_folder(folder, config="", **files):
    tiny.save_scaler(folder / "m.onnx")
    return tiny.write_model(folder, f"source: m.onnx\nprovider: cpu\n{config}", **files)


def with_files(folder, scale, prefix):
    model_folder(folder, "files: [scale.txt, helpers]", hooks=WITH_FILES)
    (folder / "helpers").mkdir(exist_ok=True)
    (folder / "helpers/words.py").write_text("from .deep import PREFIX")
    (folder / "helpers/deep.py").write_text(f"PREFIX = {prefix!r}")
    (folder / "scale.txt").write_text(str(scale))
    return folder


def test_files_are_part_of_a_version_and_travel_in_its_bundle(tmp_path, cache):
    with ortserve.load(with_files(tmp_path / "m", 3, "a")) as first:
        with ortserve.load(with_files(tmp_path / "m", 5, "b")) as second:
            assert first.version != second.version
            assert (first.predict([[1, 1, 1]]), second.predict([[1, 1, 1]])) == (["a6"], ["b10"])
        (entry,) = Selection([str(tmp_path / "m")]).entries()
        built = export_model(entry, {"": built_here(tmp_path / "m", cache)[0]}, tmp_path / "built")
    shutil.rmtree(tmp_path / "m")
    with ortserve.load(built) as model:
        shutil.rmtree(built)
        assert model.predict([[1, 1, 1]]) == ["b10"]


@pytest.mark.parametrize(
    ("config", "code", "cause"),
    [
        ("", "open('scale.txt')\ndecode = str", "only those files beside it that `files` lists"),
        ("", "async def encode(value): ...", "encode cannot be async"),
        ("files: [absent.json]", "decode = str", "absent.json does not exist"),
        ("", "class Parameters: x = 1\ndef decode(row, *, parameters): ...", "subclass of pydantic.BaseModel"),
        ("files: model.yaml", "decode = str", "has a model.yaml of its own"),
        ("", "import pydantic\nclass Parameters(pydantic.BaseModel): x: int\ndecode = str", "x needs a default"),
    ],
)
def test_mistakes_are_named(tmp_path, config, code, cause):
    assert cause in refusal(model_folder(tmp_path, config, hooks=code))


def test_a_pickle_may_hold_a_class_of_its_helpers_and_an_import_in_a_hook_is_run_once(tmp_path):
    hooks = """
import pickle
SCALER = pickle.loads(b"chelpers\\nScaler\\n)R.")
def decode(row):
    import late
    return SCALER.factor * late.FACTOR
"""
    late = "import time\ntime.sleep(0.05)\nFACTOR = 2"
    model_folder(tmp_path, "files: [helpers.py, late.py]", hooks=hooks, helpers="class Scaler: factor = 3", late=late)
    with ortserve.load(tmp_path) as model:
        assert model.predict([[1, 1, 1]] * 4) == [6] * 4
    assert "helpers" not in sys.modules


def reading(file):
    return f"from pathlib import Path\nSCALE = int(Path({str(file)!r}).read_text())\ndecode = lambda row: SCALE"


def test_a_file_that_hooks_read_from_elsewhere_counts_in_the_version(tmp_path, cache):
    folder = model_folder(tmp_path / "m", hooks=reading(outside := tmp_path / "scale.txt"))
    versions = []
    for scale in (3, 5, 3):
        outside.write_text(str(scale))
        with ortserve.load(folder) as model:
            assert model.predict([[1, 1, 1]]) == [scale]
            versions.append(model.version)
    assert versions[0] == versions[2] != versions[1]

    (entry,) = Selection([str(folder)]).entries()
    built = export_model(entry, {"": built_here(folder, cache)[0]}, tmp_path / "built")
    outside.write_text("7")
    assert "scale.txt, which has changed or gone since this version was built" in refusal(built)


def test_a_file_that_hooks_rewrite_does_not_count_in_the_version(tmp_path):
    (counter := tmp_path / "starts.txt").write_text("0")
    folder = model_folder(
        tmp_path / "m", hooks=f"{reading(counter)}\nPath({str(counter)!r}).write_text(str(SCALE + 1))"
    )
    with ortserve.load(folder) as first, ortserve.load(folder) as second:
        assert first.version == second.version


@pytest.mark.anyio
async def test_an_unloaded_model_gets_a_new_version_if_such_a_file_has_changed(tmp_path, cache):
    (outside := tmp_path / "scale.txt").write_text("3")
    folder = model_folder(tmp_path / "m", hooks=reading(outside))
    async with service_for(folder, cache, load="on-demand") as service:
        await service.registry.until(lambda routes: service.model.summary)
        before = service.model.summary.bundle
        outside.write_text("5")
        answer = (await service.http.post("/predict", json={"inputs": [[1, 1, 1]]})).json()
    assert (answer["predictions"], answer["version"] == before) == ([5], False)


@pytest.mark.anyio
async def test_parameters_come_by_json_or_url_and_bytes_go_as_they_are_if_asked_for(tmp_path, cache, logged_warnings):
    async with service_for(model_folder(tmp_path / "m", hooks=WITH_PARAMETERS), cache) as service:
        post = service.http.post
        by_json = await post("/predict", json={"inputs": 1, "parameters": {"gain": 3, "tags": ["a"]}})
        by_url = await post("/predict?gain=3&tags=a", json={"inputs": 1})
        assert by_json.json()["predictions"] == by_url.json()["predictions"] == [{"first": 12, "tags": ["a"]}]
        assert "parameters.gain: Input should be greater" in error_of(
            await post("/predict?gain=0", json={"inputs": 1}), 422
        )
        assert "this model has gain, tags" in error_of(await post("/predict?top=1", json={"inputs": 1}), 422)

        photo = saved(picture())
        for accept in ("image/png", "image/*", "text/html, application/octet-stream;q=0.5"):
            response = await post("/predict?gain=2", content=photo, headers={"accept": accept})
            assert (response.content, response.headers["content-type"]) == (photo, "image/png")
        for accept in ("*/*", "image/jpeg", "application/json, image/png", "image/png;q=0"):
            response = await post("/predict", content=photo, headers={"accept": accept})
            assert response.json()["predictions"] == [base64.b64encode(photo).decode()]
        two = await post("/predict", files=[("file", photo)] * 2, headers={"accept": "image/png"})
        assert len(two.json()["predictions"]) == 2
        assert (await post("/predictions/m?gain=2", content=photo)).content == photo

        error_of(await post("/predict", json={"inputs": "set"}), 500)
        assert "decode returned a set, which JSON cannot hold" in logged_warnings()


@pytest.mark.anyio
async def test_an_edit_of_decode_converts_and_times_nothing_and_gives_a_fresh_builds_id(tmp_path):
    async def loaded(cache):
        stages = []
        async with service_for(folder, tmp_path / cache, wait=False) as service:
            await service.registry.until(lambda routes: stages.append(service.model.stage) or routes.has_started)
            response = await service.http.post("/predict", json={"inputs": [[1, 2, 3]]})
            return response.json(), " ".join(filter(None, stages))

    folder = model_folder(tmp_path / "m", hooks="EXAMPLE = [1, 2, 3]\ndecode = lambda row: min(row)")
    first, first_stages = await loaded("cache")
    (folder / "hooks.py").write_text("EXAMPLE = [1, 2, 3]\ndecode = lambda row: max(row)")
    edited, stages = await loaded("cache")
    assert (first["predictions"], edited["predictions"]) == ([2], [6])
    assert edited == (await loaded("empty"))[0]
    assert [word in each for each in (first_stages, stages) for word in ("converting", "timing")] == [1, 1, 0, 0]
    tiny.save_scaler(folder / "m.onnx", 5)
    (folder / "hooks.py").write_text("EXAMPLE = [1, 2, 3]\ndecode = lambda row: sum(row)")
    assert (await loaded("cache"))[0]["predictions"] == [30]
