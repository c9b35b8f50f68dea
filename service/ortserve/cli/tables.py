"""What the commands print."""

import json
import shlex
from collections.abc import Iterable, Sequence
from urllib.parse import quote

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ortserve.bundle.upkeep import CacheEntry
from ortserve.errors import listed
from ortserve.graph.attention import AttentionLayers
from ortserve.loading.version import Version
from ortserve.models.routes import ModelState, Routes
from ortserve.runtime.providers import PROVIDERS, all_devices
from ortserve.tuning.plan import Candidate, Plan

_LONGEST_EXAMPLE = 1000


def print_devices() -> None:
    rows = []
    for device in all_devices():
        precisions = PROVIDERS[device.provider].precisions(device.backend.partition(".")[0])
        status = f"missing: {device.problem}" if device.problem else "works"
        status += ", but only in software, so `auto` leaves it out" if device.is_software else ""
        rows.append((device.provider, device.backend, ", ".join(precisions), status))
    _print_table(("Provider", "Backend", "Precisions", "Status"), rows)


def print_cache_entries(entries: Sequence[CacheEntry], what: str) -> None:
    rows = [
        (each.kind, each.path.name, each.source, f"{each.size_bytes / 2**20:,.1f}", f"{each.unused_days:.0f}")
        for each in entries
    ]
    if rows:
        _print_table(("Kind", "Name", "Source", "MB", "Days unused"), rows)
    print(f"{sum(each.size_bytes for each in entries) / 2**20:,.1f} MB {what}")


def print_candidates(name: str, plan: Plan) -> None:
    def row(candidate: Candidate) -> Sequence[str]:
        setup = candidate.setup
        if setup is None:
            return str(candidate), "", "", "", "", "", candidate.verdict
        return (
            str(candidate),
            f"{setup.streams} x {setup.threads}",
            str(setup.limits.max_tokens),
            f"{candidate.rows_per_second:,.0f}" + (f" ({candidate.lone_ms:.2f} ms alone)" if candidate.lone_ms else ""),
            f"{candidate.memory_mb} MB",
            _closeness(candidate, candidate.max_error),
            candidate.verdict,
        )

    _print_table(
        (name, "Streams x threads", "Batch limit", "Rows/s", "Memory", "Against the original", "Verdict"),
        map(row, plan.candidates),
    )
    if (attention := plan.winner.attention) and attention != AttentionLayers():
        print(f"Attention layers: {attention}")


def print_served(routes: Routes, url: str, has_key: bool) -> None:
    def row(model: ModelState, served: Version | None) -> Sequence[str]:
        if served is None:
            return model.entry.name, "", "", "", "not served", model.error or ""
        main = served.executor.main if served.executor.plans else None
        note = main.verification.note if main else f"uses {', '.join(served.entry.config.uses)}"
        return (
            served.entry.title + (" (default)" if model.entry.config.default else ""),
            served.manifest.task,
            str(served.execution),
            _closeness(main.plan.winner, main.verification.max_error) if main else "",
            "ready",
            "; ".join(filter(None, [_role(model, served.entry.version), note])),
        )

    on_demand = [name for name, model in routes.models.items() if model.is_on_demand]
    others = [model for model in routes.models.values() if not model.is_on_demand]
    rows = [row(model, each) for model in others for each in model.versions.values() or [None]]
    if on_demand:
        rows.append((listed(on_demand, 5), "", "", "", "on demand", "each is loaded by its first request"))
    _print_table(("Model", "Task", "Runs on", "Against the original", "State", "Note"), rows)
    for served in routes.main_versions()[:1]:
        hint = ", after `export ORTSERVE_API_KEY=<your key>`" if has_key else ""
        print(f"Open {url}, or try this{hint}:\n\n  {_curl_line(served, url, has_key)}\n", flush=True)


def _closeness(candidate: Candidate, relative_error: float | None) -> str:
    """At a lower precision the largest error in any one value can be large, and says little about the answers."""
    return str(candidate.accuracy) if candidate.accuracy else f"within {relative_error:.1e}"


def _role(model: ModelState, version: str) -> str:
    if not version:
        return ""
    configs = model.entry.config.versions
    shadow = configs[version].shadow if version in configs else 0
    return f"{model.traffic.get(version, 0) * 100:g}% of traffic" + (f", shadows {shadow * 100:g}%" if shadow else "")


def _curl_line(served: Version, url: str, has_key: bool) -> str:
    def curl(path: str) -> str:
        key = ' -H "Authorization: Bearer $ORTSERVE_API_KEY"' if has_key else ""
        return f"curl {shlex.quote(url + path.format(quote(served.id.model, safe='')))}{key}"

    predict = curl("/predict/{}")
    if served.task.takes_files and not served.manifest.hooks:
        return f"{predict} --data-binary @{'speech.wav' if served.task.view.form == 'audio' else 'photo.jpg'}"
    if (example := served.example()) is None:
        return f"{predict} -d @request.json"
    if len(body := json.dumps({"inputs": example})) > _LONGEST_EXAMPLE:
        return f"{curl('/models/{}/example')} -s | {predict} -d @-"
    return f"{predict} -d {shlex.quote(body)}"


def _print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for title in header:
        table.add_column(Text(title), overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))  # as Text, so that brackets in a name or message are not read as markup
    console = Console()
    console.width = console.width if console.is_terminal else 200
    console.print(table)
