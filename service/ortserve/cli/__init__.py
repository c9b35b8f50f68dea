"""The `ortserve` command. Each subcommand imports its own code, so that `--help` is quick."""

import logging
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from ortserve import __version__
from ortserve.config.server import Settings, load_settings
from ortserve.errors import OrtserveError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

_TARGET_HELP = "A folder of models, a model folder, a model file or a hub id."
Target = Annotated[str, typer.Argument(help=_TARGET_HELP, metavar="PATH_OR_HUB_ID")]
Only = Annotated[list[str] | None, typer.Option("--model", help="Only this model; may be repeated.")]
Provider = Annotated[str | None, typer.Option(help="auto (default), openvino, cuda, cpu or torch.")]
Backend = Annotated[str | None, typer.Option(help="OpenVINO's device: CPU, GPU or NPU (also VPU, MYRIAD).")]
Precision = Annotated[
    str | None, typer.Option(help="fp32, fp16, int8, or auto: the fastest inside the accuracy budget.")
]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"ortserve {__version__}")
        raise typer.Exit


@app.callback()
def _options(version: Annotated[bool, typer.Option("--version", callback=_print_version)] = False) -> None:
    """Serve PyTorch models on ONNX Runtime. Each server flag is also ORTSERVE_<FLAG> in the environment."""


@app.command()
def serve(
    targets: Annotated[
        list[str] | None, typer.Argument(help=f"{_TARGET_HELP} Default: ./models", metavar="[PATH_OR_HUB_ID]...")
    ] = None,
    host: Annotated[str | None, typer.Option(help="Default: 127.0.0.1")] = None,
    port: Annotated[int | None, typer.Option(help="Default: 8000")] = None,
    model: Only = None,
    provider: Provider = None,
    backend: Backend = None,
    precision: Precision = None,
    api_key: Annotated[str | None, typer.Option(help="Require `Authorization: Bearer <key>`.")] = None,
) -> None:
    """Serve models over HTTP."""
    settings = _settings(
        host=host,
        port=port,
        model=model or None,
        provider=provider,
        backend=backend,
        precision=precision,
        api_key=api_key,
    )
    from ortserve.cli.serve import run_server

    raise typer.Exit(run_server(targets or ["./models"], settings))


@app.command()
def build(
    target: Target,
    out: Annotated[Path | None, typer.Option(help="Also write the bundles here, for `ortserve serve DIR`.")] = None,
    model: Only = None,
) -> None:
    """Convert and check models without serving them."""
    settings = _settings(model=model or None)
    from ortserve.cli.build import build_models

    build_models(target, out, settings)


@app.command()
def tune(
    target: Target, model: Only = None, provider: Provider = None, backend: Backend = None, precision: Precision = None
) -> None:
    """Time each candidate again, print its speed and error, and remember the winner."""
    settings = _settings(model=model or None, provider=provider, backend=backend, precision=precision)
    from ortserve.cli.tune import tune_models

    tune_models(target, settings)


@app.command()
def devices() -> None:
    """List the providers and devices that work here, and why the others do not."""
    from ortserve.cli.tables import print_devices

    print_devices()


def _settings(**flags: Any) -> Settings:
    logging.basicConfig(format="%(asctime)s %(levelname)-7s %(message)s", datefmt="%H:%M:%S")
    settings = load_settings(**flags)
    logging.getLogger("ortserve").setLevel(settings.log_level.upper())
    return settings


def main() -> None:
    try:
        app(prog_name="ortserve")
    except OrtserveError as error:
        sys.exit(f"error: {error}")
