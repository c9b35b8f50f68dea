"""A bare library that gets all its texts in one request: `library.py ENGINE MODEL FOLDER BATCH_TOKENS PORT`.

It answers /v1/embeddings or /v1/rerank. With `prepare` as the last argument, it converts the model into FOLDER.
"""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import chain
from pathlib import Path

import numpy as np
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

engine, source, folder, batch_tokens, port = sys.argv[1:]
CORES = len(os.sched_getaffinity(0))
is_reranker = transformers.AutoConfig.from_pretrained(source).architectures[0].endswith("Classification")
model = (CrossEncoder if is_reranker else SentenceTransformer)(source, device="cpu").float().eval()
names = [name for name in ("input_ids", "attention_mask", "token_type_ids") if name in model.tokenizer("a")]


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = model

    def forward(self, *tensors):
        features = dict(zip(names, tensors, strict=True))
        if is_reranker:
            return model[0].auto_model(**features).logits[:, 0].sigmoid()
        return self.model(features)["sentence_embedding"]


def prepare():
    if engine == "onnx":
        model[0].auto_model.config.use_cache = False
        example = model.tokenizer(["a short text", "a somewhat longer text"], padding=True, return_tensors="pt")
        shapes = [({0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO},) * len(names)]
        Path(folder).mkdir(parents=True)
        torch.onnx.export(
            Network().eval(), tuple(example[name] for name in names), f"{folder}/model.onnx", dynamic_shapes=shapes
        )
    else:
        from ctranslate2.converters import TransformersConverter

        TransformersConverter(source).convert(folder)


def with_onnx_runtime():
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(f"{folder}/model.onnx", options, providers=["CPUExecutionProvider"])
    fed = [each.name for each in session.get_inputs()]

    def run(rows):
        padded = model.tokenizer.pad(rows, return_tensors="np")
        return session.run(None, {fed[index]: padded[name] for index, name in enumerate(names)})[0]

    return run


def with_ctranslate2():
    import ctranslate2

    torch.set_num_threads(1)
    encoder = ctranslate2.Encoder(folder, compute_type=engine, inter_threads=CORES, intra_threads=1)

    @torch.inference_mode()
    def run(rows):
        ids, types = ([row[name] for row in rows] for name in ("input_ids", "token_type_ids"))
        output = encoder.forward_batch(ids, token_type_ids=types)
        if is_reranker:
            return model[0].auto_model.classifier(torch.tensor(np.array(output.pooler_output)))[:, 0].sigmoid()
        tokens = np.array(output.last_hidden_state)
        return [tokens[index, : len(row)].mean(0) for index, row in enumerate(ids)]

    return run


def in_sorted_batches(texts):
    """Longest first, with a batch on each core."""
    encoded = model.tokenizer(texts, truncation=True, max_length=model.max_seq_length)
    rows = [{name: encoded[name][index] for name in names} for index in range(len(texts))]
    batches = []
    for index in sorted(range(len(rows)), key=lambda index: -len(rows[index]["input_ids"])):
        if not batches or (len(batches[-1]) + 1) * len(rows[batches[-1][0]]["input_ids"]) > int(batch_tokens):
            batches.append([])
        batches[-1].append(index)
    outputs = pool.map(lambda batch: run([rows[index] for index in batch]), batches)
    answers = dict(zip(chain(*batches), chain(*outputs), strict=True))
    return [answers[index] for index in range(len(rows))]


def predict(texts):
    if engine != "torch":
        return in_sorted_batches(texts)
    usual_tokens = len(model.tokenizer(texts[:1], truncation=True)["input_ids"][0])
    batch_size = max(int(batch_tokens) // usual_tokens, 1)
    if is_reranker:
        return model.predict(texts, batch_size=batch_size, activation_fn=torch.nn.Sigmoid())
    return model.encode(texts, batch_size=batch_size)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if is_reranker:
            scores = predict([(asked["query"], each) for each in asked["documents"]])
            answer = {"results": [{"index": n, "relevance_score": float(each)} for n, each in enumerate(scores)]}
        else:
            answer = {"data": [{"embedding": each.tolist()} for each in predict(asked["input"])]}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())


if port == "prepare":
    prepare()
else:
    run = None if engine == "torch" else with_onnx_runtime() if engine == "onnx" else with_ctranslate2()
    pool = ThreadPoolExecutor(CORES)
    HTTPServer(("127.0.0.1", int(port)), Handler).serve_forever()
