"""Fine-tunes a ResNet-18 on your photos, and saves a folder that `ortserve serve` takes."""

import argparse
import shutil
from pathlib import Path

import torch
import torchvision
import yaml
from PIL import Image, ImageOps
from torchvision import transforms

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("photos", type=Path, help="a folder with a folder of photos for each class")
parser.add_argument("out", type=Path, help="the folder to write")
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--size", type=int, default=224, help="of the network's input, in pixels")
parser.add_argument("--from-scratch", action="store_true", help="do not download ImageNet weights to start from")
options = parser.parse_args()

# Training and serving both read these, so they cannot disagree.
image = {
    "resize": options.size * 8 // 7,
    "crop": options.size,
    "mean": [0.485, 0.456, 0.406],
    "std": [0.229, 0.224, 0.225],
}
steps = [
    transforms.Resize(image["resize"]),
    transforms.RandomCrop(image["crop"]),
    transforms.RandomHorizontalFlip(),
    transforms.ToTensor(),
    transforms.Normalize(image["mean"], image["std"]),
]
photos = torchvision.datasets.ImageFolder(
    options.photos,
    transforms.Compose(steps),
    loader=lambda file: ImageOps.exif_transpose(Image.open(file)).convert("RGB"),
)

torch.manual_seed(0)
training, held_out = torch.utils.data.random_split(photos, [0.8, 0.2])
model = torchvision.models.resnet18(weights=None if options.from_scratch else "DEFAULT")
model.fc = torch.nn.Linear(model.fc.in_features, len(photos.classes))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
for epoch in range(options.epochs):
    for pixels, classes in torch.utils.data.DataLoader(training, min(16, len(training)), shuffle=True, drop_last=True):
        loss = torch.nn.functional.cross_entropy(model(pixels), classes)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch + 1}: loss {loss.item():.3f}")

shutil.rmtree(options.out / "held_out", ignore_errors=True)
for file, number in (photos.samples[index] for index in held_out.indices):  # ortserve reports its accuracy on these
    (folder := options.out / "held_out" / photos.classes[number]).mkdir(parents=True, exist_ok=True)
    shutil.copy(file, folder)
torch.save(model.state_dict(), options.out / "weights.pt")
shutil.copy(Path(__file__).with_name("model.py"), options.out)
(options.out / "labels.txt").write_text("\n".join(photos.classes), "utf-8")
files = {"source": "model.py:build", "weights": "weights.pt", "labels": "labels.txt", "samples": "held_out"}
config = files | {"task": "image-classification", "image": image}
(options.out / "model.yaml").write_text(yaml.safe_dump(config, default_flow_style=None, sort_keys=False))
print(f"Next: ortserve serve {options.out}")
