"""Brings a version back after its device has failed: on the same device, or else on a fallback."""

import logging
from dataclasses import replace
from itertools import chain, repeat
from typing import TYPE_CHECKING

from ortserve.errors import message_of
from ortserve.serving.load_job import LoadJob
from ortserve.serving.served_model import ServedModel

if TYPE_CHECKING:
    from ortserve.serving.lifecycle import Lifecycle

log = logging.getLogger(__name__)

_AGAIN_AFTER_S = (1, 2, 4, 8, 15)


def reopen(lifecycle: "Lifecycle", model: ServedModel, version: str) -> None:
    """Tries until that works, or an edit replaces the version."""
    if not ((failed := model.routing.deployments.get(version)) and failed.is_reopening):
        return
    title = failed.entry.title
    for wait_s in chain(_AGAIN_AFTER_S, repeat(_AGAIN_AFTER_S[-1])):
        if lifecycle.closing.is_set() or failed not in model.routing.deployments.values():
            return
        job, unused = LoadJob(failed.entry, while_serving=True, replaces=failed, reopens=True, must_be=failed.built), []
        try:
            unused = [deployment := lifecycle.loader.load(job)]
            with lifecycle.repository.followers.introducing(deployment, job), lifecycle.lock:
                if failed in (deployments := model.routing.deployments).values():
                    routing = replace(model.routing, deployments={**deployments, version: deployment})
                    unused = lifecycle.route(model, model.entry, routing)
                    log.info("%s: version %s is ready again", *deployment.id)
        except Exception as error:
            with lifecycle.lock:
                if failed in model.routing.deployments.values() and not lifecycle.closing.is_set():
                    model.device_error = message_of(error)
                    log.error("%s could not be reopened, and will be tried again: %s", title, model.device_error)
            lifecycle.closing.wait(wait_s)
        lifecycle.retire(unused)
