"""FastAPI around a transformers pipeline, for a file in base64."""

import base64
import io
import sys
import wave

import numpy as np
import transformers
import uvicorn
from fastapi import FastAPI
from PIL import Image
from pydantic import BaseModel

task, hub_id, port = sys.argv[1:]
app, pipeline = FastAPI(), transformers.pipeline(task, hub_id, device="cpu")


class One(BaseModel):
    inputs: str


@app.post("/predict")
def predict(request: One):
    file = io.BytesIO(base64.b64decode(request.inputs))
    if task == "object-detection":
        return {"predictions": [pipeline(Image.open(file))]}
    with wave.open(file) as sound:  # given the bytes, the pipeline would start ffmpeg, which is slower
        return {
            "predictions": [pipeline(np.frombuffer(sound.readframes(sound.getnframes()), "<i2") / np.float32(32768))]
        }


uvicorn.run(app, host="127.0.0.1", port=int(port), log_level="warning")
