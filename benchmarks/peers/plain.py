"""The endpoint that people write first: FastAPI and PyTorch, one request at a time."""

import sys

import torch
import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel
from transformers import AutoModelForSequenceClassification, AutoTokenizer

hub_id, port = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(hub_id)
model = AutoModelForSequenceClassification.from_pretrained(hub_id).eval()
app = FastAPI()


class Request(BaseModel):
    inputs: str


@app.post("/predict")
def predict(request: Request):
    with torch.inference_mode():
        scores = model(**tokenizer(request.inputs, truncation=True, return_tensors="pt")).logits[0].softmax(0)
    return {"predictions": [[{"label": model.config.id2label[int(scores.argmax())], "score": float(scores.max())}]]}


uvicorn.run(app, host="127.0.0.1", port=int(port), log_level="warning")
