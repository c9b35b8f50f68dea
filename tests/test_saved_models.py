"""What a folder holds is what is served, or the folder is refused by name. tests/models has more kinds."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

import ortserve
from ortserve.builder.tasks import _text
from ortserve.tasks.common.labels import Labels
from tests.support import saved, tiny
from tests.support.saved import PAIRS, classifier, refusal
from tests.support.server import error_of

pytestmark = pytest.mark.usefixtures("own_cache")


def test_a_cross_encoders_prompts_apply_on_every_protocol(server, zoo):
    reference = CrossEncoder(str(zoo / "ranker"), max_length=48)
    for options in ({}, {"prompt_name": "other"}):
        expected = reference.predict(PAIRS, **options).tolist()
        native = server.predict("ranker", [{"text": query, "text_pair": text} for query, text in PAIRS], **options)
        assert [each["score"] for (each,) in native] == pytest.approx(expected, abs=1e-5)
        body = {"model": "ranker", "query": "the dog", "documents": [text for _, text in PAIRS]} | options
        results = sorted(server.http.post("/v2/rerank", json=body).json()["results"], key=lambda each: each["index"])
        assert [each["relevance_score"] for each in results] == pytest.approx(expected, abs=1e-5)
        tensors = [
            {"name": name, "shape": [len(PAIRS), 1], "datatype": "BYTES", "data": texts}
            for name, texts in zip(("text", "text_pair"), zip(*PAIRS, strict=True), strict=True)
        ]
        outputs = server.http.post("/v2/models/ranker/infer", json={"inputs": tensors, "parameters": options}).json()
        assert outputs["outputs"][1]["data"] == pytest.approx(expected, abs=1e-5)
        assert expected != pytest.approx(reference.predict(PAIRS, prompt="").tolist(), abs=1e-2)


def test_an_embedders_stored_and_configured_prompts_apply_on_every_protocol(server, zoo):
    reference = SentenceTransformer(str(zoo / "embedder"))
    tensor = {"name": "text", "shape": [1, 1], "datatype": "BYTES", "data": ["good"]}
    for name, prompt in {"query": "it is ", "document": "", "Meal": "the meal was "}.items():
        chosen = {"prompt_name": name}
        vectors = [
            server.predict("embedder", "good", **chosen)[0],
            server.http.post("/v1/embeddings", json={"input": "good"} | chosen).json()["data"][0]["embedding"],
            server.http.post("/v2/models/embedder/infer", json={"inputs": [tensor], "parameters": chosen}).json()[
                "outputs"
            ][0]["data"],
        ]
        np.testing.assert_allclose(vectors, [reference.encode("good", prompt=prompt)] * 3, atol=1e-5)
    assert "query, document, Meal" in error_of(server.post("embedder", "good", prompt_name="meal"), 422)
    assert server.status("embedder")["default_prompt"] == "query"


def test_models_says_what_each_was_compared_with(server):
    compared = {
        name: server.status(name)["verification"]["compared_with"] for name in ("bert", "embedder", "ranker", "resnet")
    }
    assert compared == {
        "bert": "transformers' text-classification pipeline, on 9 inputs of up to 48 tokens",
        "embedder": "SentenceTransformer.encode, on 13 inputs of up to 24 tokens",
        "ranker": "CrossEncoder.predict, on 12 inputs of up to 48 tokens",
        "resnet": "transformers' image-classification pipeline, on 3 inputs",
    }


@pytest.mark.slow
def test_a_lora_adapter_beside_the_model_is_served(tmp_path):
    tokens = tiny.wordpiece_tokenizer()("the film was good", return_tensors="pt")
    plain = transformers.AutoModelForSequenceClassification.from_pretrained(classifier(tmp_path))
    adapted = saved.with_lora(tmp_path, tmp_path)
    expected, unadapted = (each(**tokens).logits.softmax(-1)[0, 0].item() for each in (adapted, plain))
    with ortserve.load(tmp_path, provider="cpu") as model:
        scores = {each["label"]: each["score"] for each in model.predict("the film was good")[0]}
    assert scores["LABEL_0"] == pytest.approx(expected, abs=1e-5) != unadapted


def test_the_build_refuses_a_bundle_that_would_answer_differently(tmp_path, monkeypatch):
    """Each fault is one that the probes cannot see, since the graph and the module that we loaded still agree."""
    folder = classifier(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(Labels, "rank", lambda self, logits, top_k: [{"label": "LABEL_0", "score": 0.5}] * 2)
        assert "would not answer as transformers' text-classification pipeline" in refusal(folder, provider="torch")
    load = _text.load_pretrained

    def load_wrongly(*arguments):
        model = load(*arguments)
        model.bert.embeddings.position_embeddings.weight.data[-1] += torch.arange(16)  # only the longest input reads it
        return model

    monkeypatch.setattr(_text, "load_pretrained", load_wrongly)
    assert "For 'The meal was" in refusal(folder, provider="torch")


def test_a_head_that_would_be_left_out_is_refused_by_name(tmp_path):
    weights = safetensors.torch.load_file(file := classifier(tmp_path) / "model.safetensors")
    safetensors.torch.save_file(weights | {"crf.transitions": torch.ones(2, 2)}, file)
    assert "holds crf.transitions" in refusal(tmp_path)
    safetensors.torch.save_file(weights, file)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"architectures": ["MyOwnClassifier"]}))
    assert "holds classifier.bias, classifier.weight, which BertModel would not use" in refusal(tmp_path)


def test_a_timm_folder_without_timm_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setattr("ortserve.builder.originals.pretrained.find_spec", lambda name: None)
    (tmp_path / "config.json").write_text('{"architecture": "resnet18", "num_classes": 1000, "pretrained_cfg": {}}')
    assert "[vision] extra" in refusal(tmp_path)


def test_a_refusal_gives_the_true_cause_and_no_advice_that_fails(tmp_path, zoo):
    transformers.T5Config(architectures=["T5ForConditionalGeneration"]).save_pretrained(tmp_path / "t5")
    assert "decoder_start_token_id" in (message := refusal(tmp_path / "t5"))
    assert "model.py" not in message
    file = tiny.save_onnx(tmp_path / "m.onnx", "g (float[N, 1] x) => (float[N, 1] y) { y = NoSuchOperator(x) }")
    assert "NoSuchOperator" in (message := refusal(file))
    assert "torch" not in message
    assert "the keys are" in (message := refusal(file, colours="a"))
    assert "nearest" not in message
    assert "saved as a CrossEncoder" in refusal(zoo / "ranker", task="embedding")
    assert "takes no prompts" in refusal(zoo / "tagger", prompts={"a": "b"})
    assert "at most 48 tokens" in refusal(zoo / "bert", max_length=64)
