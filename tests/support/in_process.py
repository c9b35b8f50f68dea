"""Builds and tunes in the test's own process, which has imported PyTorch already."""

import json
import sys
import tempfile
import threading
from contextlib import closing, contextmanager, nullcontext, suppress
from pkgutil import resolve_name
from unittest import mock

from ortserve.child import Children
from ortserve.config.discovery import Selection
from ortserve.config.server import Settings
from ortserve.errors import OrtserveError
from ortserve.loading.loader import Loader
from ortserve.runtime import contention
from ortserve.tuning import trial

_building = threading.Lock()


@contextmanager
def as_in_own_process():
    """A build changes these for the rest of its process, so two at once would put back each other's."""
    with (
        _building,
        mock.patch.object(sys, "path", list(sys.path)),
        mock.patch.object(tempfile, "tempdir", tempfile.gettempdir()),
    ):
        yield


class NoChildren(Children):
    machine_is_busy = False  # what the tuner is told, whatever other tests are running

    def call(self, function, arguments, progress, low_priority=False):
        # No test depends on the quality of a timing.
        with (
            as_in_own_process() if function.startswith("ortserve.builder") else nullcontext(),
            mock.patch.dict(trial.WINDOW_S, {False: 0.002, True: 0.002}),
            mock.patch.object(contention, "machine_is_busy", return_value=self.machine_is_busy),
            mock.patch.object(contention, "IDLE_SHARE", 0),
            mock.patch.object(trial, "end_after"),  # its time limit would end the tests
            mock.patch.object(trial, "release_unused_memory"),  # half a second, beside PyTorch's objects
        ):
            return json.loads(
                json.dumps(resolve_name(function)(**json.loads(json.dumps(arguments)), progress=progress))
            )


def built_here(folder, cache):
    """As `ortserve build` does. Returns the bundle, and whether it had to be converted."""
    (entry,) = Selection([str(folder)]).entries()
    stages = []
    loader = Loader(Settings(cache_dir=cache), children=NoChildren)
    bundle = loader.bundle(loader.prepare(entry, on_progress=stages.append))
    return bundle, "converting to ONNX" in stages


def fill_cache(*targets, cache, **flags):
    """So that a server with the same flags starts at once. What fails to load is left for the server to report."""
    settings = Settings(cache_dir=cache, **flags)
    with closing(Loader(settings, children=NoChildren)) as loader:
        for entry in settings.selection(list(map(str, targets))).entries():
            for version in entry.versions().values():
                with suppress(OrtserveError):
                    loader.load(loader.prepare(version)).pipeline.close()
