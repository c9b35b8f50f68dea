"""The benchmark's table and chart."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, ScalarFormatter

TITLES = {"sentiment": "DistilBERT SST-2", "embeddings": "MiniLM embeddings", "images": "ResNet-50"}
_COLOURS = {"ortserve": "#0b5cd5", "FastAPI": "#777777", "LitServe": "#c2571a", "infinity": "#2a8c55"}


def table(name: str, rows: list[dict]) -> str:
    """In Markdown. The ratio is to the best peer at the most clients, other than those in INT8."""
    best = max((row["loads"][-1]["per_second"] for row in rows if row["is_yardstick"]), default=None)
    counts = [f"{load['clients']} client{'s' * (load['clients'] > 1)}" for load in rows[0]["loads"]]
    lines = [[TITLES[name], *counts, "Ratio", "Agreement", "Of the limit", "MB", "Start, s"]]
    lines.append(["---"] * len(lines[0]))
    for row in rows:
        loads = [f"{each['per_second']:.0f} ({each['p50_ms']:.1f}, {each['p99_ms']:.0f})" for each in row["loads"]]
        ratio = f"{row['loads'][-1]['per_second'] / best:.2f}" if best else ""
        costs = [f"{row['share_of_limit']:.0%}", f"{row['memory_mb']:.0f}", f"{row['start_s']:.1f}"]
        agreement = format(row["agreement"], ".4f" if name == "embeddings" else ".1%")
        lines.append([row["server"], *loads, ratio, agreement, *costs])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def draw(results: dict[str, list[dict]], file: Path) -> None:
    figure = Figure(figsize=(max(3.7 * len(results), 7), 4), layout="constrained")
    legend = {}
    for axes, (name, rows) in zip(figure.subplots(1, len(results), squeeze=False)[0], results.items(), strict=True):
        for family, row in {row["family"]: row for row in sorted(rows, key=_peak)}.items():
            (legend[family],) = axes.plot(
                [load["per_second"] for load in row["loads"]],
                [load["p50_ms"] for load in row["loads"]],
                "o:" if family.endswith("INT8") else "o--" if family.endswith(("auto", "+ ORT")) else "o-",
                color=_COLOURS[family.split()[0]],
                linewidth=1.2 if row["is_peer"] else 2.2,
                markersize=4,
            )
        axes.set(title=TITLES[name], xlabel="Requests a second", ylabel="Median latency, ms", yscale="log", xlim=0)
        axes.yaxis.set(major_locator=LogLocator(subs=(1, 3)), major_formatter=ScalarFormatter())
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.25)
    names = sorted(legend, key=lambda family: (not family.startswith("ortserve"), family.lower()))
    figure.legend([legend[name] for name in names], names, loc="outside lower center", ncols=4, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(file, metadata={"Date": None} if file.suffix == ".svg" else None)


def _peak(row: dict) -> float:
    return row["loads"][-1]["per_second"]
