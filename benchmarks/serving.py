"""`make bench`: ortserve and its peers, in turn, on the same inputs and cores."""

import argparse
import json
import shutil
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from benchmarks import contenders, generation, media, passages, report
from benchmarks.arithmetic import matrix_multiply_limit
from benchmarks.contenders import WORK, Contender
from benchmarks.load import Load, run_load
from benchmarks.process import Running, running
from benchmarks.workloads import MODELS, Workload, as_jpeg, crops, image_inputs, read_photos, read_texts

CLIENTS = (1, 8, 32)
_OFFLINE = {"HF_HUB_OFFLINE": "1"}
_IMAGE_SAMPLES, _FEWEST_SERVED = 264, 100
_DISTURBED = 0.08  # a measurement that lost more of the CPU to the host is made again, once


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [*MODELS, *passages.MODELS, *media.MODELS, *generation.MODELS]
    parser.add_argument("--models", nargs="+", choices=names, default=names)
    parser.add_argument("--texts", type=Path, help="a file with one text a line")
    parser.add_argument("--images", type=Path, help="a folder of photos")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=6, help="at 32 clients; fewer clients get less")
    parser.add_argument("--no-peers", action="store_true", help="measure ortserve alone")
    parser.add_argument("--gpu", action="store_true", help="CUDA in FP16, against LitServe with PyTorch in FP16")
    parser.add_argument("--out", type=Path, default=WORK, help="a folder for the table, the chart and the raw figures")
    options = parser.parse_args()
    WORK.mkdir(exist_ok=True)
    limit = matrix_multiply_limit()
    results = {}
    for name in filter(MODELS.get, options.models):
        workload, source = _prepare(name, options)
        field = [contenders.ortserve(source), contenders.ortserve(source, "auto")]
        field = [contenders.ortserve(source, "fp16", ["--provider", "cuda"])] if options.gpu else field
        limit_per_second = limit / workload.flops_per_input  # this also downloads the model
        for contender in field:
            print(f"{name}: converting and tuning for {contender}", flush=True)
            with running(contender.command, contender.request(workload.task, workload.inputs[0])):
                pass
        if options.gpu and not options.no_peers:
            field += contenders.litserve_on_gpu(workload.task, workload.hub_id)
        elif not options.no_peers:
            task, hub_id = workload.task, workload.hub_id
            field += [contenders.plain(task, hub_id), *contenders.litserve(task, hub_id)]
            field += contenders.infinity(task, hub_id)
        results[name] = _measure(workload, _finalists(workload, field, options.seconds / 2), options, limit_per_second)
        print(report.table(name, results[name]), flush=True)
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "results.json").write_text(json.dumps(results, indent=1))
    tables = [report.table(name, rows) for name, rows in results.items()]
    for kind in () if options.gpu else (passages, media, generation):
        for name in filter(kind.MODELS.get, options.models):
            tables.append(kind.table(name, options))
            print(tables[-1], flush=True)
    (options.out / "results.md").write_text("\n".join(tables))
    if results:
        report.draw(results, options.out / "latency-throughput.svg")
    print(f"The matrix-multiply limit is {limit / 1e9:.0f} GFLOP/s. The results and the chart are in {options.out}")


def _prepare(name: str, options: argparse.Namespace) -> tuple[Workload, object]:
    """Also returns what ortserve is asked to serve."""
    if name != "images":
        return Workload(name, read_texts(options.texts)), MODELS[name][1]
    photos, folder = read_photos(options.images), WORK / "images"
    if len(photos) >= _IMAGE_SAMPLES + _FEWEST_SERVED:
        samples, photos = photos[:_IMAGE_SAMPLES], photos[_IMAGE_SAMPLES:]
    else:
        print(f"{name}: there are too few photos to keep some apart, so ortserve is tuned on crops of those it serves")
        samples = crops(photos, _IMAGE_SAMPLES)
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "samples").mkdir(parents=True)
    for number, sample in enumerate(samples):
        (folder / f"samples/{number}.jpg").write_bytes(as_jpeg(sample))
    (folder / "model.yaml").write_text(f"source: {MODELS[name][1]}\nsamples: samples\n")
    return Workload(name, image_inputs(photos)), folder


def _finalists(workload: Workload, field: list[Contender], seconds: float) -> dict[Contender, dict]:
    """Each family's best setting under load, and the peer that is quickest for a lone client.

    Memory and start time are taken here, while each server has the machine to itself.
    """
    busy, lone, costs = {}, {}, {}
    for contender in field:
        with _start(workload, contender) as server:
            busy[contender] = _load(workload, contender, server, CLIENTS[-1], seconds, warm_up_s=1.5).per_second
            lone[contender] = _load(workload, contender, server, 1, seconds / 4).percentile_ms(50)
            costs[contender] = {"memory_mb": server.memory_mb(), "start_s": server.start_s}
        print(f"{workload.name}: {contender}: {busy[contender]:.0f}/s, alone {lone[contender]:.1f} ms", flush=True)
    families = dict.fromkeys(contender.family for contender in field)
    chosen = [max((each for each in field if each.family == family), key=busy.get) for family in families]
    chosen += sorted((each for each in field if each.is_peer and each.is_yardstick), key=lone.get)[:1]
    return {contender: costs[contender] for contender in chosen}


def _measure(workload: Workload, finalists: dict, options: argparse.Namespace, limit_per_second: float) -> list[dict]:
    loads = {contender: {clients: [] for clients in CLIENTS} for contender in finalists}
    with ExitStack() as stack:
        servers = {}
        for contender in finalists:
            servers[contender] = stack.enter_context(_start(workload, contender))
            _load(workload, contender, servers[contender], CLIENTS[-1], 2)
            servers[contender].pause()
        for run in range(options.runs):
            print(f"{workload.name}: run {run + 1} of {options.runs}", flush=True)
            for contender, server in servers.items():
                server.resume()
                for clients, runs in loads[contender].items():
                    seconds = options.seconds if clients == CLIENTS[-1] else options.seconds / 3
                    runs.append(_load(workload, contender, server, clients, seconds))
                server.pause()
    return [_row(workload, each, loads[each], limit_per_second) | costs for each, costs in finalists.items()]


def _row(workload: Workload, contender: Contender, loads: dict[int, list[Load]], limit_per_second: float) -> dict:
    figures = [
        {
            "clients": clients,
            "per_second": median(run.per_second for run in runs),
            "stolen": [run.stolen for run in runs],
            "each_run": [run.per_second for run in runs],
            "p50_ms": median(run.percentile_ms(50) for run in runs),
            "p99_ms": median(run.percentile_ms(99) for run in runs),
        }
        for clients, runs in loads.items()
    ]
    answers = {index: body for runs in loads.values() for run in runs for index, body in run.answers.items()}
    return {
        "server": str(contender),
        "family": contender.family,
        "is_peer": contender.is_peer,
        "is_yardstick": contender.is_peer and contender.is_yardstick,
        "agreement": workload.agreement(_predictions(contender, answers)),
        "loads": figures,
        "share_of_limit": figures[-1]["per_second"] / limit_per_second,
    }


def _start(workload: Workload, contender: Contender):
    return running(contender.command, contender.request(workload.task, workload.inputs[0]), _OFFLINE)


def _load(
    workload: Workload, contender: Contender, server: Running, clients: int, seconds: float, warm_up_s: float = 0
) -> Load:
    requests = [contender.request(workload.task, each) for each in workload.inputs]
    warm_up_s = warm_up_s or (1 if clients == CLIENTS[-1] else 0.3)
    load = run_load(server.port, requests, clients, seconds, warm_up_s)
    if load.stolen > _DISTURBED:
        load = min(load, run_load(server.port, requests, clients, seconds, warm_up_s), key=lambda each: each.stolen)
    if contender.is_yardstick:
        workload.check(str(contender), _predictions(contender, load.answers), contender.exact)
    return load


def _predictions(contender: Contender, answers: dict[int, bytes]) -> dict[int, list]:
    return {index: contender.prediction(body) for index, body in answers.items()}


if __name__ == "__main__":
    main()
