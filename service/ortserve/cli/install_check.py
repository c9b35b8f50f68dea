"""Proves that the installed packages convert and run a model."""

import sys
from importlib import import_module

import ortserve
from ortserve.cli.tables import print_devices
from ortserve.errors import OrtserveError


def check_install() -> None:
    torch = import_module("torch")  # not a plain import: nothing else in this package may load torch
    try:
        print_devices()
        model = ortserve.ORTInferenceModule(torch.nn.Linear(2, 2))
        model(torch.ones(2, 2))
    except OrtserveError as error:
        sys.exit(f"error: {error}")
    assert model.execution
    print(f"ortserve {ortserve.__version__} works: a test model ran with {model.execution}. Nothing to compile.")
