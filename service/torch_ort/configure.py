"""`python -m torch_ort.configure`, which install scripts for torch-ort-infer run. There is nothing to compile."""

import sys

import torch

import ortserve
from ortserve.cli.tables import print_devices


def _check_install() -> None:
    """Proves that the installed packages convert and run a model."""
    try:
        print_devices()
        model = ortserve.ORTInferenceModule(torch.nn.Linear(2, 2))
        model(torch.ones(2, 2))
    except ortserve.OrtserveError as error:
        sys.exit(f"error: {error}")
    assert model.execution
    print(f"ortserve {ortserve.__version__} works: a test model ran with {model.execution}. Nothing to compile.")


if __name__ == "__main__":
    _check_install()
