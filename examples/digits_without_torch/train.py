"""Trains an .onnx file on scikit-learn's digits, without PyTorch: `python train.py OUT_FOLDER`.

The data is the UCI set "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak.
"""

import sys
from pathlib import Path

import numpy as np
import onnx
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from ortserve.training import Trainer, prepare

out, random = Path(sys.argv[1]), np.random.default_rng(0)
out.mkdir(parents=True)
images, labels = load_digits(return_X_y=True)
images, test_images, labels, test_labels = train_test_split(
    images, labels, test_size=0.2, random_state=0, stratify=labels
)

# An untrained model, which any tool might have written.
model = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 18]>
    digits (float[N, 64] x) => (float[N, 10] logits) <float brightest = {16}> {
        scaled = Div(x, brightest)
        hidden = Gemm(scaled, w1, b1)
        active = Relu(hidden)
        logits = Gemm(active, w2, b2)
    }
""")
for name, shape in {"w1": (64, 500), "b1": (500,), "w2": (500, 10), "b2": (10,)}.items():
    model.graph.initializer.append(onnx.numpy_helper.from_array(random.normal(0, 0.05, shape).astype("f"), name))
onnx.save(model, out / "untrained.onnx")

prepare(out / "untrained.onnx", out / "prepared", images[:32], labels[:32], loss="cross_entropy")
trainer = Trainer(out / "prepared")
for epoch in range(30):
    for batch in np.array_split(random.permutation(len(images)), len(images) // 32):
        trainer.step(images[batch], labels[batch], learning_rate=3e-3 * (1 - epoch / 30))
    trainer.save(out / "checkpoint.npz")

trainer.export(out / "digits.onnx")
right = trainer.predict(test_images).argmax(1) == test_labels
print(f"accuracy on {len(right)} held-out images: {right.mean():.1%}")
