"""The flags that several commands share, and how a flag is described."""

from typing import Annotated, Any

import typer

from ortserve.tables import Quoting

TARGET_HELP = (
    "PATH_OR_HUB_ID is a Hugging Face hub id, a model's folder or file, or a folder of models. A folder or file may be "
    "in an object store, as in s3://bucket/models."
)


def argument(name: str) -> Any:
    """A positional argument. It is hidden, since typer would show its Python type; the command's help explains it."""
    return typer.Argument(metavar=name, hidden=True)


def option(value: str, meaning: str) -> Any:
    """A flag. `value` is the placeholder that the help shows in place of its Python type."""
    return typer.Option(metavar=value, help=meaning, show_default=False)


Target = Annotated[str, argument("PATH_OR_HUB_ID")]
Only = Annotated[list[str] | None, option("NAME", "Use only this model of the folder. May be repeated.")]
Name = Annotated[str | None, option("NAME", "A name for the model, if there is only one. Default: its folder's name.")]
TaskOption = Annotated[
    str | None, option("TASK", "The task, such as embedding, if there is only one model. Default: inferred.")
]
Provider = Annotated[str | None, option("NAME", "openvino, cuda, webgpu, cpu or torch. Default: auto, the fastest.")]
Backend = Annotated[str | None, option("DEVICE", "CPU, GPU or NPU; or several GPUs, as in GPU.0,GPU.1.")]
Precision = Annotated[
    str | None,
    option("NAME", "fp32, fp16, bf16, int8, or auto: the fastest that keeps the answers. Default on a CPU: fp32."),
]
Columns = Annotated[
    list[str] | None, option("NAME", "The column with the input. Repeat it for a model with several inputs.")
]
Parameters = Annotated[
    list[str] | None, option("NAME=VALUE", "A parameter of the task, such as top_k=3. May be repeated.")
]
QuotingOption = Annotated[
    Quoting | None,
    option("csv|none", "Whether quotation marks enclose a table's cells, as a spreadsheet's do, or are text."),
]
OneVersion = Annotated[
    str | None, option("NAME", "One of the model's versions. Default: the one with the most traffic.")
]
OneModel = Annotated[str | None, option("NAME", "The model to use, from a folder that has several.")]
