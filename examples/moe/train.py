"""`torchrun --standalone --nproc-per-node 2 examples/moe/train.py OUT_FOLDER`, then `ortserve serve OUT_FOLDER`.

The data is the UCI set "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak.
"""

import shutil
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from model import RowReader, build
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from ort_moe.grids import DistributionGrid
from ort_moe.utils import broadcast_parameters, get_moe_loss, merge_checkpoint, moe_module_all_reduce, save_checkpoint

CONFIG = """\
source: model.py:build
weights: weights.pt
inputs:
  rows: {dtype: float32, shape: [-1, 8]}
"""

out, digits = Path(sys.argv[1]), load_digits()
parts = train_test_split(
    digits.images.astype("f"), digits.target, test_size=0.2, random_state=0, stratify=digits.target
)
images, test_images, labels, test_labels = map(torch.from_numpy, parts)

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
grid = DistributionGrid(expert_parallel_group_size=world)
torch.manual_seed(rank)  # so that the ranks' experts start out different
model = RowReader(grid)
broadcast_parameters(model, grid)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)

for epoch in range(12):
    for batch in torch.randperm(len(images), generator=torch.Generator().manual_seed(epoch)).split(64):
        own = batch[rank::world]
        loss = torch.nn.functional.cross_entropy(model(images[own]), labels[own]) + get_moe_loss(model)[0]
        optimizer.zero_grad()
        loss.backward()
        moe_module_all_reduce(model, grid)
        optimizer.step()

save_checkpoint(model, grid, out / "checkpoint")
dist.destroy_process_group()

if rank == 0:
    whole = build().eval()
    whole.load_state_dict(merge_checkpoint(out / "checkpoint"))
    torch.save(whole.state_dict(), out / "weights.pt")
    shutil.copy(Path(__file__).with_name("model.py"), out)
    (out / "model.yaml").write_text(CONFIG)
    right = whole(test_images).argmax(1) == test_labels
    print(f"accuracy on {len(right)} held-out images: {right.float().mean():.1%}")
