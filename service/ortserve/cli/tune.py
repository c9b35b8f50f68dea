"""`ortserve tune`."""

from ortserve.cli.build import for_each_model
from ortserve.cli.tables import print_candidates
from ortserve.config.server import Settings
from ortserve.loading.load import Load, Purpose
from ortserve.loading.loader import Loader


def tune_models(target: str, settings: Settings) -> None:
    def tune(loader: Loader, load: Load) -> None:
        version = loader.load(load)
        version.pipeline.close()
        plans = version.executor.plans
        for graph, checked in plans.items():
            print_candidates(load.entry.title + (f" ({graph})" if len(plans) > 1 else ""), checked.plan)

    list(for_each_model(target, settings, tune, Purpose.TUNE))
