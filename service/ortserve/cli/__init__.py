"""The `ortserve` command. Each subcommand imports its own code, so that `--help` is quick."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from ortserve.cli.logs import configure_logging
from ortserve.cli.options import (
    TARGET_HELP,
    Backend,
    Columns,
    Name,
    OneModel,
    OneVersion,
    Only,
    Parameters,
    Precision,
    Provider,
    QuotingOption,
    Target,
    TaskOption,
    argument,
    option,
)
from ortserve.config.server import Settings, load_settings
from ortserve.errors import OrtserveError
from ortserve.release import __version__

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
cache_app = typer.Typer(no_args_is_help=True, help="List and prune the converted models on this machine.")
app.add_typer(cache_app, name="cache")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"ortserve {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Serve PyTorch models on ONNX Runtime.

    \b
    Examples:
      ortserve serve sentence-transformers/all-MiniLM-L6-v2
      ortserve predict models/sentiment reviews.txt --out scores.jsonl
      ortserve serve --help
    """


@app.command(epilog=f"{TARGET_HELP} The default is ./models.")
def serve(
    targets: Annotated[list[str] | None, argument("PATH_OR_HUB_ID")] = None,
    host: Annotated[str | None, option("ADDRESS", "Use 0.0.0.0 to accept other machines. Default: 127.0.0.1.")] = None,
    port: Annotated[int | None, option("PORT", "The port for HTTP. Default: 8000.")] = None,
    grpc_port: Annotated[int | None, option("PORT", "Also serve gRPC, on this port.")] = None,
    metrics_port: Annotated[int | None, option("PORT", "Also serve /metrics on this port, without a key.")] = None,
    model: Only = None,
    name: Name = None,
    task: TaskOption = None,
    provider: Provider = None,
    backend: Backend = None,
    precision: Precision = None,
    load: Annotated[
        str | None, option("WHEN", "on-demand loads a model when a request needs it. Default: at-start.")
    ] = None,
    max_model_memory: Annotated[
        str | None,
        option("SIZE", "Unload idle on-demand models to stay within this, such as 2GB. Default: 60% of all."),
    ] = None,
    idle_seconds: Annotated[
        float | None, option("SECONDS", "Unload an on-demand model that has had no request for this long.")
    ] = None,
    workers: Annotated[
        str | None, option("COUNT", "Processes that take requests. Default: auto, which is 1 below 8 cores.")
    ] = None,
    api_key: Annotated[str | None, option("KEY", "Require the header `Authorization: Bearer KEY`.")] = None,
    api_key_file: Annotated[Path | None, option("FILE", "Read that key from a file.")] = None,
    keys_file: Annotated[
        Path | None, option("FILE", "Give each caller its own key, models and rate. Edits apply at once.")
    ] = None,
    watch: Annotated[bool | None, typer.Option(help="Reload a model when its files change.")] = None,
    allow_control: Annotated[
        bool | None, typer.Option(help="Let requests load and unload models. Needs an API key.")
    ] = None,
    drain_seconds: Annotated[
        float | None, option("SECONDS", "After SIGTERM, fail the readiness check but keep serving this long.")
    ] = None,
    ssl_certfile: Annotated[Path | None, option("FILE", "Use TLS, with this certificate.")] = None,
    ssl_keyfile: Annotated[Path | None, option("FILE", "The certificate's private key.")] = None,
    root_path: Annotated[
        str | None, option("PREFIX", "The path under which a proxy offers this server, such as /ml.")
    ] = None,
    cors_origin: Annotated[
        list[str] | None, option("URL", "Let web pages from this origin call the server. May be repeated.")
    ] = None,
    allowed_host: Annotated[
        list[str] | None,
        option("NAME", "Without an API key, also answer to this host name, such as a proxy's. May be repeated."),
    ] = None,
    trusted_proxy: Annotated[
        list[str] | None,
        option("ADDRESS", "Trust X-Forwarded-* headers from this address or network. Default: loopback."),
    ] = None,
    log_format: Annotated[str | None, option("FORMAT", "text or json. Default: text.")] = None,
) -> None:
    """Serve models over HTTP. Each flag is also a variable, such as ORTSERVE_PORT.

    \b
    Examples:
      ortserve serve sentence-transformers/all-MiniLM-L6-v2
      ortserve serve models --watch --host 0.0.0.0 --api-key-file key.txt
      ortserve serve models/sentiment --precision auto --grpc-port 8001
    """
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
        keys_file=keys_file,
        metrics_port=metrics_port,
        load=load,
        max_model_memory=max_model_memory,
        idle_seconds=idle_seconds,
        watch=watch,
        allow_control=allow_control,
        drain_seconds=drain_seconds,
        ssl_certfile=ssl_certfile,
        ssl_keyfile=ssl_keyfile,
        root_path=root_path,
        cors_origin=cors_origin or None,
        allowed_host=allowed_host or None,
        trusted_proxy=trusted_proxy or None,
        log_format=log_format,
    )
    from ortserve.telemetry.variables import drop_unknown_propagators

    drop_unknown_propagators()
    from ortserve.cli.serve import run_server

    raise typer.Exit(run_server(settings.selection(targets or ["./models"]), settings))


@app.command()
def predict(
    target: Annotated[str, argument("MODEL")],
    source: Annotated[Path, argument("INPUT")],
    out: Annotated[Path, option("FILE", "The .jsonl or .parquet file to write.")],
    column: Columns = None,
    keep: Annotated[list[str] | None, option("NAME", "Copy this column to the output. May be repeated.")] = None,
    parameter: Parameters = None,
    quoting: QuotingOption = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the output, and start from the first row.")
    ] = False,
    version: OneVersion = None,
    model: OneModel = None,
    name: Name = None,
    task: TaskOption = None,
    provider: Provider = None,
    backend: Backend = None,
    precision: Precision = None,
) -> None:
    """Score a file or a folder without a server. To resume a run that was stopped, repeat its command.

    MODEL is a hub id, or a model's folder or file. INPUT is a .txt, .jsonl, .csv, .tsv or .parquet file, or a folder
    of images or recordings.

    \b
    Examples:
      ortserve predict models/sentiment reviews.csv --column review --keep id --out scores.jsonl
      ortserve predict models/images photos --parameter top_k=1 --out labels.parquet
    """
    settings = _settings(model=model, name=name, task=task, provider=provider, backend=backend, precision=precision)
    from ortserve.cli.predict import score_file
    from ortserve.file_scoring.run import Options

    options = Options(source, out, column or (), keep or (), parameter or (), overwrite, quoting)
    raise typer.Exit(score_file(target, version, options, settings))


@app.command()
def check(
    target: Annotated[str, argument("MODEL")],
    source: Annotated[Path, argument("INPUT")],
    column: Columns = None,
    parameter: Parameters = None,
    quoting: QuotingOption = None,
    rows: Annotated[int, typer.Option(min=1, metavar="COUNT", help="Run only the first so many.")] = 1000,
    version: OneVersion = None,
    model: OneModel = None,
    task: TaskOption = None,
    provider: Provider = None,
    backend: Backend = None,
    precision: Precision = None,
) -> None:
    """Compare the served model's answers with the original's, on your own inputs. The exit status is 0 if they agree.

    MODEL and INPUT are as for `ortserve predict`.

    \b
    Examples:
      ortserve check models/sentiment reviews.txt
      ortserve check models/images photos --precision auto
    """
    settings = _settings(model=model, task=task, provider=provider, backend=backend, precision=precision)
    from ortserve.cli.check import check_file
    from ortserve.file_scoring.inputs import Inputs

    inputs = Inputs(source, column or (), parameter or (), quoting, settings)
    raise typer.Exit(check_file(target, version, inputs, rows, settings))


@app.command(epilog=TARGET_HELP)
def build(
    target: Target,
    out: Annotated[
        str | None, option("FOLDER", "Also write the converted models to this folder or s3:// URL, to serve from.")
    ] = None,
    model: Only = None,
    name: Name = None,
    task: TaskOption = None,
) -> None:
    """Convert and check models without serving them.

    \b
    Examples:
      ortserve build models --out built
      ortserve serve built
    """
    settings = _settings(model=model or None, name=name, task=task)
    from ortserve.cli.build import build_models

    build_models(target, out, settings)


@app.command(epilog=TARGET_HELP)
def tune(
    target: Target,
    model: Only = None,
    provider: Provider = None,
    backend: Backend = None,
    precision: Precision = None,
    task: TaskOption = None,
) -> None:
    """Find the fastest way to run a model on this machine. The result is remembered.

    \b
    Examples:
      ortserve tune models/sentiment
      ortserve tune models/sentiment --precision auto
    """
    settings = _settings(model=model or None, provider=provider, backend=backend, precision=precision, task=task)
    from ortserve.cli.tune import tune_models

    tune_models(target, settings)


@app.command()
def devices() -> None:
    """List the devices that work here, and why others do not."""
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
def prune_cache(days: Annotated[float, typer.Option(min=0, metavar="DAYS", help="0 removes everything.")] = 30) -> None:
    """Remove the converted models that no server has loaded for some days.

    \b
    Example:
      ortserve cache prune --days 7
    """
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
