"""timm needs torchvision, so these run in a venv of their own, which also tries a newer torch."""

import io

import pytest
import timm
import torch
import transformers
from PIL import Image

import ortserve
from tests.support.pictures import picture, saved
from tests.vision.support import timm_scores

pytestmark = pytest.mark.usefixtures("own_cache")

PHOTOS = [saved(picture(size, seed)) for seed, size in enumerate([(640, 427), (301, 500), (225, 224)])]


@pytest.mark.hub
def test_a_hub_classifier_has_its_head_its_preprocessing_and_imagenets_labels():
    reference, names = timm.create_model("resnet18.a1_in1k", pretrained=True), timm.data.ImageNetInfo()
    with ortserve.load("timm/resnet18.a1_in1k", provider="cpu") as model:
        for photo, ranked in zip(PHOTOS, model.predict(PHOTOS), strict=True):
            best = timm_scores(reference, photo).topk(5)
            assert ranked == [
                {"label": names.index_to_description(index), "score": pytest.approx(score, abs=1e-4)}
                for score, index in zip(best.values.tolist(), best.indices.tolist(), strict=True)
            ]


@pytest.mark.parametrize("saved_by", ["timm", "transformers"])
def test_a_fine_tuned_folder_keeps_its_own_labels(tmp_path, saved_by):
    reference = timm.create_model("test_resnet", num_classes=3)
    torch.nn.init.normal_(reference.get_classifier().weight, std=3)
    timm.models.save_for_hf(
        reference, tmp_path / "timm", model_config={"label_names": ["a", "b", "c"]}, safe_serialization=True
    )
    # transformers cannot read the `model_args` that timm saves.
    wrapped = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "timm", model_args=None)
    wrapped.save_pretrained(tmp_path / "transformers")
    with ortserve.load(tmp_path / saved_by, provider="cpu") as model:
        scores = {each["label"]: each["score"] for each in model.predict(PHOTOS[0])[0]}
    assert scores == pytest.approx(dict(zip("abc", timm_scores(reference, PHOTOS[0]).tolist(), strict=True)), abs=1e-4)


def test_a_model_made_for_another_image_size_gets_that_size(tmp_path):
    reference = timm.create_model("vit_tiny_patch16_224", num_classes=3, depth=1, img_size=96)
    torch.nn.init.normal_(reference.get_classifier().weight, std=0.3)
    timm.models.save_for_hf(reference, tmp_path, model_config={"label_names": ["a", "b", "c"]}, safe_serialization=True)
    expected = timm_scores(timm.create_model(f"local-dir:{tmp_path}", pretrained=True), PHOTOS[0])
    with ortserve.load(tmp_path, provider="cpu") as model:
        scores = {each["label"]: each["score"] for each in model.predict(PHOTOS[0])[0]}
    assert scores == pytest.approx(dict(zip("abc", expected.tolist(), strict=True)), abs=1e-4)


def test_a_backbone_gives_timms_features(tmp_path):
    reference = timm.create_model("test_resnet", num_classes=0).eval()
    timm.models.save_for_hf(reference, tmp_path, safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(reference))
    with ortserve.load(tmp_path, task="image-embedding", provider="cpu") as model:
        expected = reference(transform(Image.open(io.BytesIO(PHOTOS[0])))[None])[0].tolist()
        assert model.predict(PHOTOS[0]) == [pytest.approx(expected, abs=1e-4)]
