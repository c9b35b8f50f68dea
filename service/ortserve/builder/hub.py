"""Downloads from the Hugging Face hub. Runs in a child process, which can be stopped at any point."""

import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TypeVar

from ortserve.child import Progress
from ortserve.errors import SourceError, first_line

ONNX_FILES = ("model.onnx", "onnx/model.onnx")  # in full precision; repositories also hold quantized copies

_SETTINGS = ("*.json", "*.txt", "*.model", "*.spm", "*.jinja", "*.codes", "*.tiktoken")
_OTHER_RUNTIMES = ("onnx", "openvino", "coreml")
_TIMEOUT_S = 20
_PARALLEL_FILES = 8
_RETRY_AFTER_S = (1, 2, 4, 8, 15)
_LONGEST_WAIT_S = 60
_WORTH_RETRYING = (429, 500, 502, 503, 504)

Value = TypeVar("Value")


def download(hub_id: str, revision: str, with_code: bool, progress: Progress) -> dict[str, str]:
    """Returns the local `folder` and its `commit`. Without the hub, an earlier download is used."""
    import huggingface_hub as hub
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not sys.stderr.isatty():
        disable_progress_bars()
    try:
        # The first call has a time limit. The second lists what a mirror really holds, which may be fewer files.
        with_retries(lambda: hub.model_info(hub_id, revision=revision, timeout=_TIMEOUT_S), progress)
        names = with_retries(lambda: hub.list_repo_files(hub_id, revision=revision), progress)
    except Exception as error:
        _explain_refusal(error, hub_id, revision)
        cached = hub.try_to_load_from_cache(hub_id, "config.json", revision=revision)
        if not isinstance(cached, str):
            raise SourceError(
                f"{hub_id} is not a local path, and the hub cannot supply it: {first_line(error)}"
            ) from error
        progress("the hub cannot be reached; using the copy downloaded earlier")
        folder = Path(cached).parent
    else:
        progress(f"downloading {hub_id}")
        try:
            folder = _download_files(hub_id, revision, _needed_files(names, with_code), progress)
        except Exception as error:
            # A gated model's description is public, and only its files are not.
            _explain_refusal(error, hub_id, revision)
            raise SourceError(f"downloading {hub_id} failed: {first_line(error)}") from error
    return {"folder": str(folder), "commit": folder.name}


def _download_files(hub_id: str, revision: str, names: list[str], progress: Progress) -> Path:
    """Returns their folder. `snapshot_download` would also list the commit's tree, which some mirrors cannot do."""
    import huggingface_hub as hub

    def fetch(name: str, at: str) -> Path:
        return Path(with_retries(lambda: hub.hf_hub_download(hub_id, name, revision=at), progress))

    if not names:
        raise SourceError("it has no config, weights or ONNX file")
    folder = fetch(names[0], revision).parents[names[0].count("/")]
    with ThreadPoolExecutor(_PARALLEL_FILES) as pool:  # at the first file's commit, in case the branch moves
        list(pool.map(partial(fetch, at=folder.name), names[1:]))
    return folder


def with_retries(request: Callable[[], Value], progress: Progress) -> Value:
    """For a hub that is busy. Other failures pass through."""
    for usual_s in _RETRY_AFTER_S:
        try:
            return request()
        except Exception as error:
            response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
            if response is None or response.status_code not in _WORTH_RETRYING:
                raise
            asked = response.headers.get("Retry-After", "")
            wait_s = min(int(asked), _LONGEST_WAIT_S) if asked.isdecimal() else usual_s
            progress(f"the hub answered {response.status_code}; trying again in {wait_s} s")
            time.sleep(wait_s)
    return request()


def _explain_refusal(error: Exception, hub_id: str, revision: str) -> None:
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

    for cause in (error, error.__cause__):
        if isinstance(cause, GatedRepoError):
            raise SourceError(f"{hub_id} is gated: accept its terms on the hub, and set HF_TOKEN") from error
        if isinstance(cause, RevisionNotFoundError):
            raise SourceError(f"{hub_id} has no revision {revision!r}") from error
        if isinstance(cause, RepositoryNotFoundError):
            raise SourceError(
                f"{hub_id} is neither a local path nor a model on the hub; a private one needs HF_TOKEN"
            ) from error


def _needed_files(names: list[str], with_code: bool) -> list[str]:
    """Repositories often hold the same weights in five formats."""
    paths = [path for path in map(PurePosixPath, names) if path.parts[0] not in _OTHER_RUNTIMES]
    safetensors = [path for path in paths if path.suffix == ".safetensors"]
    # An adapter's file does not stand in for the model's own.
    covered = {(path.parent, path.name.startswith("adapter")) for path in safetensors}
    pickles = [
        path
        for path in paths
        if (fnmatch(path.name, "pytorch_model*.bin") or path.name == "adapter_model.bin")
        and (path.parent, path.name.startswith("adapter")) not in covered
    ]
    weights = list(map(str, safetensors + pickles))
    if not weights and (graph := next((name for name in ONNX_FILES if name in names), None)):
        weights = [name for name in names if name.startswith(graph)]  # with its external data
    patterns = (*_SETTINGS, *(["*.py"] if with_code else []))
    return [str(path) for path in paths if any(fnmatch(path.name, pattern) for pattern in patterns)] + weights
