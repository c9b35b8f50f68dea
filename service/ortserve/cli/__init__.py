"""The `ortserve` command. Each subcommand imports its own code, so that `--help` is quick."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from ortserve import __version__
from ortserve.cli.logs import configure_logging
from ortserve.config.server import Settings, load_settings
from ortserve.errors import OrtserveError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
cache_app = typer.Typer(no_args_is_help=True, help="List and prune the cache.")
app.add_typer(cache_app, name="cache")

_TARGET_HELP = "A folder of models, a model folder, a model file or a hub id. A folder or file may be in a store: s3://bucket/models"
Target = Annotated[str, typer.Argument(help=_TARGET_HELP, metavar="PATH_OR_HUB_ID")]
Only = Annotated[list[str] | None, typer.Option("--model", help="Only this model; may be repeated.")]
Name = Annotated[str | None, typer.Option(help="The model's name, in place of its folder's. For one model.")]
TaskOption = Annotated[str | None, typer.Option(help="The task, in place of the inferred one. For one model.")]
Provider = Annotated[str | None, typer.Option(help="auto (default), openvino, cuda, cpu or torch.")]
Backend = Annotated[str | None, typer.Option(help="The device: CPU, GPU, NPU (also VPU), or several: GPU.0,GPU.1")]
Precision = Annotated[
    str | None, typer.Option(help="fp32, fp16, bf16, int8, or auto: the fastest inside the accuracy budget.")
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
    grpc_port: Annotated[
        int | None, typer.Option(help="Also serve the Open Inference Protocol over gRPC here.")
    ] = None,
    model: Only = None,
    name: Name = None,
    task: TaskOption = None,
    provider: Provider = None,
    backend: Backend = None,
    precision: Precision = None,
    workers: Annotated[
        str | None, typer.Option(help="Processes that take requests. Default: auto, which is 1 below 8 cores")
    ] = None,
    api_key: Annotated[str | None, typer.Option(help="Require `Authorization: Bearer <key>`.")] = None,
    api_key_file: Annotated[Path | None, typer.Option(help="Read that key from a file.")] = None,
    watch: Annotated[bool | None, typer.Option(help="Reload models when their files change.")] = None,
    allow_control: Annotated[
        bool | None, typer.Option(help="Let requests load and unload the served folders' models. Needs an API key.")
    ] = None,
    drain_seconds: Annotated[float | None, typer.Option(help="After SIGTERM, serve on unready. Default: 0")] = None,
    ssl_certfile: Annotated[Path | None, typer.Option(help="Serve HTTPS with this certificate.")] = None,
    ssl_keyfile: Annotated[Path | None, typer.Option(help="The certificate's private key.")] = None,
    root_path: Annotated[str | None, typer.Option(help="The prefix under which a proxy offers this server.")] = None,
    cors_origin: Annotated[
        list[str] | None, typer.Option(help="Let this site's pages call it; may be repeated.")
    ] = None,
    trusted_proxy: Annotated[
        list[str] | None, typer.Option(help="Honour X-Forwarded-* from this address or network. Default: loopback")
    ] = None,
    log_format: Annotated[str | None, typer.Option(help="text (default) or json.")] = None,
) -> None:
    """Serve models over HTTP, and gRPC if asked."""
    settings = _settings(
        host=host,
        port=port,
        grpc_port=grpc_port,
        model=model or None,
        name=name,
        task=task,
        provider=provider,
        backend=backend,
        precision=precision,
        workers=workers,
        api_key=api_key,
        api_key_file=api_key_file,
        watch=watch,
        allow_control=allow_control,
        drain_seconds=drain_seconds,
        ssl_certfile=ssl_certfile,
        ssl_keyfile=ssl_keyfile,
        root_path=root_path,
        cors_origin=cors_origin or None,
        trusted_proxy=trusted_proxy or None,
        log_format=log_format,
    )
    from ortserve.cli.serve import run_server

    raise typer.Exit(run_server(settings.selection(targets or ["./models"]), settings))


@app.command()
def predict(
    target: Annotated[str, typer.Argument(help="One model: a folder, a file or a hub id.", metavar="MODEL")],
    source: Annotated[
        Path,
        typer.Argument(
            help="A .txt, .jsonl, .csv, .tsv or .parquet file, or a folder of images or audio.", metavar="INPUT"
        ),
    ],
    out: Annotated[Path, typer.Option(help="The .jsonl or .parquet file to write.")],
    column: Annotated[
        list[str] | None,
        typer.Option(help="The column that holds the input. Repeat it for a model with several inputs."),
    ] = None,
    keep: Annotated[list[str] | None, typer.Option(help="Copy this column to the output; may be repeated.")] = None,
    parameter: Annotated[
        list[str] | None, typer.Option(help="One of the task's parameters, such as top_k=3; may be repeated.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the output, and start from the first row.")
    ] = False,
    version: Annotated[str | None, typer.Option(help="One of the model's versions. Default: the main one")] = None,
    model: Annotated[str | None, typer.Option(help="The model to use, of a folder that has several.")] = None,
    name: Name = None,
    task: TaskOption = None,
    provider: Provider = None,
    backend: Backend = None,
    precision: Precision = None,
) -> None:
    """Score a file or a folder without a server. The same command resumes a run that was stopped.

    Example: ortserve predict models/sentiment reviews.csv --column review --keep id --out scores.jsonl
    """
    settings = _settings(model=model, name=name, task=task, provider=provider, backend=backend, precision=precision)
    from ortserve.cli.predict import score_file
    from ortserve.file_scoring.run import Options

    options = Options(source, out, column or (), keep or (), parameter or (), overwrite)
    raise typer.Exit(score_file(target, version, options, settings))


@app.command()
def build(
    target: Target,
    out: Annotated[
        str | None, typer.Option(help="Also write the bundles to this folder or s3:// URL, to be served.")
    ] = None,
    model: Only = None,
    name: Name = None,
    task: TaskOption = None,
) -> None:
    """Convert and check models without serving them."""
    settings = _settings(model=model or None, name=name, task=task)
    from ortserve.cli.build import build_models

    build_models(target, out, settings)


@app.command()
def tune(
    target: Target,
    model: Only = None,
    provider: Provider = None,
    backend: Backend = None,
    precision: Precision = None,
    task: TaskOption = None,
) -> None:
    """Time each candidate again, print its speed and error, and remember the winner."""
    settings = _settings(model=model or None, provider=provider, backend=backend, precision=precision, task=task)
    from ortserve.cli.tune import tune_models

    tune_models(target, settings)


@app.command()
def devices() -> None:
    """List the providers and devices that work here, and why the others do not."""
    from ortserve.cli.tables import print_devices

    print_devices()


@cache_app.command("list")
def list_cache() -> None:
    """List what the cache holds."""
    from ortserve.bundle.upkeep import list_entries
    from ortserve.cli.tables import print_cache_entries

    root = _settings().cache_dir
    print_cache_entries(list(list_entries(root)), f"in {root}")


@cache_app.command("prune")
def prune_cache(days: Annotated[float, typer.Option(min=0, help="0 removes everything.")] = 30) -> None:
    """Remove what no server has loaded for some days, and what killed builds left behind."""
    from ortserve.bundle.upkeep import prune
    from ortserve.cli.tables import print_cache_entries

    print_cache_entries(list(prune(_settings().cache_dir, days)), "removed")


def _settings(**flags: Any) -> Settings:
    settings = load_settings(**flags)
    configure_logging(settings)
    return settings


def main() -> None:
    try:
        app(prog_name="ortserve")
    except OrtserveError as error:
        sys.exit(f"error: {error}")
