"""From inputs to answers, as a peer's user would write it: transformers, on PyTorch or on ONNX Runtime.

Run as `pipeline.py TASK HUB_ID FILE`, it exports the ONNX file.
"""

import base64
import io
import sys

import torch
import transformers
from PIL import Image
from transformers.models.auto.image_processing_auto import AutoImageProcessor

_MODEL_CLASSES = {
    "text-classification": "AutoModelForSequenceClassification",
    "embedding": "AutoModel",
    "image-classification": "AutoModelForImageClassification",
}


class Network(torch.nn.Module):
    def __init__(self, task, hub_id):
        super().__init__()
        self.task, self.model = task, getattr(transformers, _MODEL_CLASSES[task]).from_pretrained(hub_id)

    def forward(self, values, mask=None):
        if self.task != "embedding":
            return (self.model(values) if mask is None else self.model(values, mask)).logits.softmax(-1)
        tokens = self.model(values, mask).last_hidden_state * mask[..., None]
        return torch.nn.functional.normalize(tokens.sum(1) / mask.sum(1, keepdim=True))


class Pipeline:
    def __init__(self, task, hub_id, onnx_file=None, threads=None, device="cpu"):
        self.task, self.labels = task, transformers.AutoConfig.from_pretrained(hub_id).id2label
        if task == "image-classification":
            self.processor = AutoImageProcessor.from_pretrained(hub_id, backend="pil")
        else:
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(hub_id)
        if threads:
            torch.set_num_threads(threads)
        self.network = _session(onnx_file, threads) if onnx_file else Network(task, hub_id).eval()
        self.device = device
        if device != "cpu":
            self.network = self.network.half().to(device)

    def encode(self, inputs):
        if self.task == "image-classification":
            images = [Image.open(io.BytesIO(base64.b64decode(each))).convert("RGB") for each in inputs]
            return (self.processor(images, return_tensors="pt")["pixel_values"],)
        limit = 256 if self.task == "embedding" else None  # sentence-transformers' own, for this model
        encoded = self.tokenizer(inputs, padding=True, truncation=True, max_length=limit, return_tensors="pt")
        return encoded["input_ids"], encoded["attention_mask"]

    def __call__(self, inputs):
        with torch.inference_mode():
            tensors = self.encode(inputs)
            if self.device == "cpu":
                rows = self.network(*tensors)
            else:
                tensors = [x.to(self.device, torch.half if x.is_floating_point() else None) for x in tensors]
                rows = self.network(*tensors).float().cpu()
        if self.task == "embedding":
            return rows.tolist()
        return [[{"label": self.labels[int(row.argmax())], "score": float(row.max())}] for row in rows]


def _session(file, threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    return lambda *tensors: session.run(None, {name: x.numpy() for name, x in zip(names, tensors, strict=True)})[0]


def _export(task, hub_id, file):
    pipeline = Pipeline(task, hub_id)
    if task == "image-classification":
        example, axes = (torch.rand(2, 3, 224, 224),), {0: "batch"}
    else:
        example, axes = pipeline.encode(["a short text", "a somewhat longer text"]), {0: "batch", 1: "length"}
    torch.onnx.export(pipeline.network, example, file, dynamo=True, dynamic_shapes=[axes] * len(example))


if __name__ == "__main__":
    _export(*sys.argv[1:])
