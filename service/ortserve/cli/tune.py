"""`ortserve tune`."""

from dataclasses import replace

from ortserve.cli.build import for_each_model
from ortserve.cli.tables import print_candidates
from ortserve.config.server import Settings


def tune_models(target: str, settings: Settings) -> None:
    for entry, deployment in for_each_model(
        target, settings, lambda loader, job: loader.load(replace(job, retune=True))
    ):
        deployment.pipeline.close()
        for graph, checked in deployment.engines.items():
            print_candidates(f"{entry.name} ({graph})" if len(deployment.engines) > 1 else entry.name, checked.plan)
