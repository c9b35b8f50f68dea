"""FastAPI around a library that generates text: `generating.py ENGINE HUB_ID FOLDER AT_ONCE PORT`.

ENGINE is `generate`, `pipeline`, or a compute type of faster-whisper, which keeps its model in FOLDER. The cores are
divided between AT_ONCE requests. Whisper decodes greedily, and is told the language so that it encodes only once.
"""

import base64
import io
import os
import sys
import threading
import wave

import numpy as np
import torch
import transformers
import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel

engine, hub_id, folder, at_once, port = sys.argv[1:]
THREADS = max(len(os.sched_getaffinity(0)) // int(at_once), 1)
WINDOW = 30 * 16_000


def samples_of(text):
    with wave.open(io.BytesIO(base64.b64decode(text))) as sound:
        return np.frombuffer(sound.readframes(sound.getnframes()), "<i2") / np.float32(32768)


def with_generate():
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(hub_id)
    tokenizer = transformers.AutoTokenizer.from_pretrained(hub_id)

    def run(text, parameters):
        tokens = model.generate(**tokenizer(text, return_tensors="pt"), **parameters)
        return tokenizer.decode(tokens[0], skip_special_tokens=True)

    return run


def with_pipeline():
    pipeline = transformers.pipeline("automatic-speech-recognition", hub_id, device="cpu")

    def run(text, parameters):
        samples = samples_of(text)
        options = parameters | {"num_beams": 1}
        return pipeline(samples, return_timestamps=len(samples) > WINDOW, generate_kwargs=options)["text"]

    return run


def with_faster_whisper():
    from ctranslate2.converters import TransformersConverter
    from faster_whisper import WhisperModel

    if not os.path.exists(folder):
        TransformersConverter(hub_id, copy_files=["tokenizer.json", "preprocessor_config.json"]).convert(folder)
    model = WhisperModel(folder, "cpu", compute_type=engine, cpu_threads=THREADS, num_workers=int(at_once))

    def run(text, parameters):
        samples = samples_of(text)
        options = {"beam_size": 1, "temperature": 0, "condition_on_previous_text": False}
        segments, _ = model.transcribe(samples, without_timestamps=len(samples) <= WINDOW, **options, **parameters)
        return "".join(each.text for each in segments)

    return run


class One(BaseModel):
    inputs: str
    parameters: dict


app, turns = FastAPI(), threading.Semaphore(int(at_once))
run = {"generate": with_generate, "pipeline": with_pipeline}.get(engine, with_faster_whisper)()


@app.post("/predict")
def predict(request: One):
    with turns:
        torch.set_num_threads(THREADS)
        return {"predictions": [{"text": run(request.inputs, request.parameters)}]}


uvicorn.run(app, host="127.0.0.1", port=int(port), log_level="warning")
