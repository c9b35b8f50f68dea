"""Downloads from the Hugging Face hub. Its client retries a busy hub, for as long as the hub asks it to wait."""

import json
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from fnmatch import fnmatch
from functools import partial
from itertools import product
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import quote

from ortserve.child import WARNING, Progress
from ortserve.errors import SourceError, first_line

ONNX_FILES = ("model.onnx", "onnx/model.onnx")  # in full precision; repositories also hold quantized copies
COLBERT_SETTINGS = "artifact.metadata"
_SETTINGS = ("*.json", "*.txt", "*.model", "*.spm", "*.jinja", "*.codes", "*.tiktoken", COLBERT_SETTINGS)
_ROOT_FILES = ("config.json", "modules.json")  # a static model or a Router may have only the second
_OTHER_RUNTIMES = ("onnx", "openvino", "coreml")
# The files that transformers looks for, in its order. An adapter's do not stand in for the model's own.
_WEIGHTS = (("model.safetensors", "pytorch_model.bin"), ("adapter_model.safetensors", "adapter_model.bin"))
_INDEX = ".index.json"  # after the name of weights that are split into shards
_TIMEOUT_S = 20
_PARALLEL_FILES = 8


class NotOnHubError(SourceError):
    pass


class Snapshot(NamedTuple):
    folder: Path  # named after its commit
    settings: list[str]  # the files that were downloaded
    weights: list[str]  # the weight files, which are downloaded separately


def download_settings(hub_id: str, revision: str, with_code: bool, progress: Progress) -> Snapshot:
    """Downloads every needed file but the weights. If the hub cannot be reached, an earlier download is used."""
    import huggingface_hub as hub
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not sys.stderr.isatty():
        disable_progress_bars()
    try:
        names = _list_files(hub_id, revision)
    except Exception as error:
        _explain_refusal(error, hub_id, revision)
        earlier = (hub.try_to_load_from_cache(hub_id, name, revision=revision) for name in _ROOT_FILES)
        if not (cached := next((each for each in earlier if isinstance(each, str)), None)):
            raise SourceError(
                f"{hub_id} is not a local path, and the hub cannot supply it: {first_line(error)}"
            ) from error
        progress(f"{WARNING}the hub cannot be reached, so the copy that was downloaded earlier is used")
        return Snapshot(Path(cached).parent, [], [])
    progress(f"downloading {hub_id}")
    patterns = (*_SETTINGS, *(["*.py"] if with_code else []))
    own = [path for path in map(PurePosixPath, names) if path.parts[0] not in _OTHER_RUNTIMES]
    settings = [str(path) for path in own if any(fnmatch(path.name, pattern) for pattern in patterns)]
    if not settings:
        raise SourceError(f"{hub_id} has no config.json; download its file yourself, and serve that")
    with _downloading(hub_id, revision):
        folder = Path(hub.hf_hub_download(hub_id, settings[0], revision=revision)).parents[settings[0].count("/")]
    download_files(hub_id, folder.name, settings[1:])  # at the first file's commit, in case the branch moves
    weights = list(_pytorch_weights(own, folder))
    if with_code:  # the model's own code may read any safetensors file
        weights += [str(path) for path in own if path.suffix == ".safetensors" and str(path) not in weights]
    if not weights and (graph := next((name for name in ONNX_FILES if name in names), None)):
        weights = [name for name in names if name.startswith(graph)]  # with its external data
    return Snapshot(folder, settings, weights)


def download_files(hub_id: str, commit: str, names: Sequence[str]) -> None:
    """Downloads file by file: `snapshot_download` also lists the commit's tree, which some mirrors cannot do."""
    import huggingface_hub as hub

    with _downloading(hub_id, commit), ThreadPoolExecutor(_PARALLEL_FILES) as pool:
        list(pool.map(partial(hub.hf_hub_download, hub_id, revision=commit), names))


def is_pytorch_weights(file_name: str) -> bool:
    return any(file_name.removesuffix(_INDEX) in names for names in _WEIGHTS)


def _pytorch_weights(paths: list[PurePosixPath], downloaded: Path) -> Iterator[str]:
    """Only the weight files that transformers would load.

    Repositories often hold the same weights in five formats, and unrelated files of those formats too.
    """
    names = set(map(str, paths))
    for parent, formats in product(dict.fromkeys(path.parent for path in paths), _WEIGHTS):
        candidates = (f"{parent / name}{ending}" for name in formats for ending in ("", _INDEX))
        chosen = next((name for name in candidates if name in names), None)
        if chosen and chosen.endswith(_INDEX):
            shards = json.loads((downloaded / chosen).read_bytes()).get("weight_map", {}).values()
            yield from sorted(names.intersection(str(parent / shard) for shard in shards))
        elif chosen:
            yield chosen


def _list_files(hub_id: str, revision: str) -> list[str]:
    import huggingface_hub as hub
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff  # type: ignore[attr-defined]

    # Unlike `list_repo_files`, this request has a time limit, and fails at once without a network.
    url = f"{hub.constants.ENDPOINT}/api/models/{hub_id}/revision/{quote(revision, safe='')}"
    hf_raise_for_status(
        http_backoff("GET", url, retry_on_exceptions=(), headers=build_hf_headers(), timeout=_TIMEOUT_S)
    )
    return hub.list_repo_files(hub_id, revision=revision)  # what a mirror really holds, which may be fewer files


@contextmanager
def _downloading(hub_id: str, revision: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _explain_refusal(error, hub_id, revision)  # a gated model's description is public, and only its files are not
        raise SourceError(f"downloading {hub_id} failed: {first_line(error)}") from error


def _explain_refusal(error: Exception, hub_id: str, revision: str) -> None:
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

    for cause in (error, error.__cause__):
        if isinstance(cause, GatedRepoError):
            raise SourceError(f"{hub_id} is gated: accept its terms on the hub, and set HF_TOKEN") from error
        if isinstance(cause, RevisionNotFoundError):
            raise SourceError(f"{hub_id} has no revision {revision!r}") from error
        if isinstance(cause, RepositoryNotFoundError):
            raise NotOnHubError(
                f"{hub_id} is neither a local path nor a model on the hub; a private one needs HF_TOKEN"
            ) from error
