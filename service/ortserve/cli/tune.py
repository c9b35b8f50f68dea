"""`ortserve tune`."""

from ortserve.cli.build import for_each_model
from ortserve.cli.tables import print_candidates
from ortserve.config.server import Settings


def tune_models(target: str, settings: Settings) -> None:
    tuned = for_each_model(
        target, settings, lambda loader, entry, progress: loader.load(entry, progress, retune=True).plan
    )
    for entry, plan in tuned:
        print_candidates(entry.name, plan)
