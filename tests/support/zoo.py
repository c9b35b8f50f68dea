"""The repository of tiny models that most server tests share."""

import json
import shutil
from pathlib import Path

import torch
import transformers
from torch import nn

from tests.support import saved, tiny
from tests.support.devices import is_present

MISBEHAVING = """
    import os, time

    def encode(row):
        if row == "hang":
            time.sleep(10_000)
        if row == "crash":
            os.abort()
        return row

    def decode(row):
        try:
            return {2: "two"}[int(row[0])]
        except KeyError as error:
            raise ValueError(f"no name for {row[0]}") from error
"""

ROOT = Path(__file__).parents[2]

SEQUENCE_MODEL = """
    import torch
    from torch import nn

    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.lstm = nn.Embedding(10, 4), nn.LSTM(4, 3, batch_first=True)

        def forward(self, ids, gain):
            states, _ = self.lstm(self.embed(ids))
            unit = gain / (gain.norm(dim=1, keepdim=True) + 1e-8)
            return {"states": states, "last": states[:, -1] * gain, "unit": unit, "top": ids.amax(1)}

    def build():
        return Reader()
"""

HOOKS = """
    EXAMPLE = {"width": 1, "height": 2, "depth": 3}

    def encode(box):
        return [box["width"], box["height"], box["depth"]]

    def decode(doubled, box):
        return {"name": box.get("name"), "girth": doubled.sum(), "ratio": doubled[0] / doubled[1]}
"""


def sequence_model(folder):
    namespace = {}
    exec((folder / "model.py").read_text(), namespace)
    model = namespace["build"]()
    if (folder / "weights.pt").exists():
        model.load_state_dict(torch.load(folder / "weights.pt"))
    return model.eval()


def linear_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 3), nn.Tanh()).eval()


def fill(folder):
    labels = {"id2label": {0: "no", 1: "maybe", 2: "yes"}}
    tiny.save_text_model(folder / "bert", transformers.BertForSequenceClassification, **labels)
    tiny.write_model(folder / "bert", "source: .\ndefault: true\nprovider: cpu")
    tiny.save_text_model(
        folder / "roberta",
        transformers.RobertaForSequenceClassification,
        tiny.wordpiece_tokenizer(truncation_side="left", padding_side="left"),
        problem_type="multi_label_classification",
        **labels,
    )
    tiny.write_model(
        folder / "roberta", "source: .\nprovider: OpenVINO" if is_present("openvino", "CPU") else "source: ."
    )
    tiny.save_gpt2_classifier(folder / "gpt2")
    prompts = {"q": "it is a film and ", "other": "we "}
    saved.cross_encoder(folder / ".ranker", prompts=prompts, default_prompt_name="q").rename(folder / "ranker")
    tiny.save_answerer(folder / "answerer")
    tiny.save_tagger(folder / "tagger")
    tiny.save_embedder(folder / "embedder")
    tiny.save_image_classifier(folder / "resnet")
    shutil.copytree(ROOT / "models/digits", folder / "digits")

    sequence = tiny.write_model(
        folder / "sequence",
        """
        source: model.py:build
        weights: weights.pt
        inputs:
          gain: {dtype: float32, shape: [3]}
          ids: {dtype: INT64, shape: [-1]}
        """,
        model=SEQUENCE_MODEL,
    )
    torch.manual_seed(0)
    torch.save(sequence_model(sequence).state_dict(), sequence / "weights.pt")
    torch.export.save(torch.export.export(linear_model(), (torch.ones(2, 4),)), folder / "fixed.pt2")

    tiny.save_scaler(folder / "double.onnx")
    for name, graph in {
        "log": "g (float[N, 1] x) => (float[N, 1] y) { y = Log(x) }",
        "echo": "g (int64[N, L] x) => (int64[N, L] y) { y = Identity(x) }",
        "mixes": "g (float[N, 2] x) => (float[N, 2] y) { y = Softmax<axis = 0>(x) }",
        "peak": "g (float[N, 1] x) => (float[N, 1] y) <float k = {1e9}> "
        "{ p = ReduceMax(x) m = Max(p, k) y = Div(x, m) }",
        "remainder": "g (int64[N, 1] x, int64[N, 1] d) => (int64[N, 1] y) { y = Mod(x, d) }",
        "columns": "g (float[N, 2] x) => (float[2, N] y) { y = Transpose(x) }",
    }.items():
        tiny.save_onnx(folder / name / "model.onnx", graph)
        tiny.write_model(folder / name, "source: model.onnx\nprovider: cpu")
    tiny.write_model(folder / "hooked", "source: ../double.onnx\nprovider: cpu", hooks=HOOKS)
    for name in (
        "gpt2",
        "embedder",
        "resnet",
        "ranker",
        "answerer",
        "tagger",
    ):  # naming the provider halves the time spent timing
        tiny.write_model(folder / name, "source: .\nprovider: cpu")

    tiny.write_model(folder / "embedder", 'source: .\nprovider: cpu\nprompts: {Meal: "the meal was "}')

    unsupported = shutil.copytree(folder / "embedder", folder / "unsupported")
    modules = json.loads((unsupported / "modules.json").read_text())
    modules[2]["type"] = "sentence_transformers.models.LSTM"
    (unsupported / "modules.json").write_text(json.dumps(modules))
    tiny.write_model(unsupported, "source: .\noptional: true")
    tiny.write_model(folder / "headless", "source: ../.encoder\ntask: text-classification\noptional: true")
    remote = tiny.write_model(
        folder / "remote", "source: .\noptional: true", custom=f"open({str(folder / '.code-ran')!r}, 'w')"
    )
    (remote / "config.json").write_text('{"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}')
