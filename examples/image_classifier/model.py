"""The network alone. ortserve calls `build`, and then loads the weights that model.yaml names."""

from pathlib import Path

import torchvision


def build():
    labels = Path(__file__).with_name("labels.txt").read_text("utf-8").splitlines()
    return torchvision.models.resnet18(num_classes=len(labels))
