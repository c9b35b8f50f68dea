"""Fine-tunes a text classifier on ONNX Runtime, and saves a folder that `ortserve serve` takes."""

import argparse
import csv

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from torch_ort import ORTModule, set_seed
from torch_ort.optim import FusedAdam

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", help="a file with a heading line, and then a label, a tab and a text on each line")
parser.add_argument("out", help="the folder to write")
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--lr", type=float, default=1e-4)
options = parser.parse_args()

with open(options.data, encoding="utf-8-sig", newline="") as file:
    rows = [row for row in csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE) if "".join(row).strip()][1:]
names = sorted({label for label, _ in rows})

set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(options.model)
model = AutoModelForSequenceClassification.from_pretrained(options.model, id2label=dict(enumerate(names))).train()
model = ORTModule(model)  # the only change to an ordinary training loop
optimizer = FusedAdam(model.parameters(), lr=options.lr, weight_decay=0.01)

for epoch in range(options.epochs):
    total = 0
    for batch in torch.randperm(len(rows)).split(16):
        labels, texts = zip(*(rows[index] for index in batch), strict=True)
        inputs = tokenizer(list(texts), padding=True, truncation=True, return_tensors="pt")
        loss = torch.nn.functional.cross_entropy(model(**inputs).logits, torch.tensor(list(map(names.index, labels))))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item() * len(batch)
    print(f"epoch {epoch + 1}: loss {total / len(rows):.3f}")

print(*model.placements, sep="\n")
model.save_pretrained(options.out)
tokenizer.save_pretrained(options.out)
