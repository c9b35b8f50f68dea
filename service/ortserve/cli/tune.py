"""`ortserve tune`."""

from dataclasses import replace

from ortserve.cli.build import for_each_model
from ortserve.cli.tables import print_candidates
from ortserve.config.server import Settings
from ortserve.serving.load_job import LoadJob
from ortserve.serving.loader import Loader


def tune_models(target: str, settings: Settings) -> None:
    def tune(loader: Loader, job: LoadJob) -> None:
        deployment = loader.load(replace(job, retune=True))
        deployment.pipeline.close()
        for graph, checked in deployment.engines.items():
            print_candidates(job.entry.title + (f" ({graph})" if len(deployment.engines) > 1 else ""), checked.plan)

    list(for_each_model(target, settings, tune))
