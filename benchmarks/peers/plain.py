"""The endpoint that people write first: FastAPI and PyTorch, one request at a time."""

import runpy
import sys

import torch
import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel

task, source, port = sys.argv[1:]
app = FastAPI()

if task == "tensor":
    from safetensors.torch import load_file

    model = runpy.run_path(f"{source}/model.py")["build"]().eval()
    model.load_state_dict(load_file(f"{source}/model.safetensors"))

    class Rows(BaseModel):
        inputs: list[list[float]]

    @app.post("/predict")
    def predict_rows(request: Rows):
        with torch.inference_mode():
            return {"predictions": model(torch.tensor(request.inputs)).tolist()}
else:
    from pipeline import Pipeline

    pipeline = Pipeline(task, source)

    class One(BaseModel):
        inputs: str

    @app.post("/predict")
    def predict(request: One):
        return {"predictions": pipeline([request.inputs])}


uvicorn.run(app, host="127.0.0.1", port=int(port), log_level="warning")
