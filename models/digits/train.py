"""Trains model.safetensors on scikit-learn's digits: `python models/digits/train.py`.

The data is the UCI set "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak.
"""

from pathlib import Path

import torch
from model import build
from safetensors.torch import save_model
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split


def main() -> None:
    torch.manual_seed(0)
    images, labels = load_digits(return_X_y=True)
    parts = train_test_split(images.astype("float32"), labels, test_size=0.2, random_state=0, stratify=labels)
    train_images, test_images, train_labels, test_labels = map(torch.from_numpy, parts)
    model = build()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(60):
        for batch in torch.randperm(len(train_images)).split(32):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(train_images[batch]), train_labels[batch]).backward()
            optimizer.step()
    accuracy = (model(test_images).argmax(1) == test_labels).float().mean()
    print(f"accuracy on {len(test_labels)} held-out images: {accuracy:.1%}")
    save_model(model, str(Path(__file__).with_name("model.safetensors")))


if __name__ == "__main__":
    main()
