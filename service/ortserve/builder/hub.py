"""Downloads from the Hugging Face hub. Runs in a child process, which can be stopped at any point."""

import sys
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

from ortserve.child import Progress
from ortserve.errors import SourceError, first_line

_SETTINGS = ("*.json", "*.txt", "*.model", "*.jinja", "*.codes", "*.tiktoken")
_OTHER_RUNTIMES = ("onnx", "openvino", "coreml")
_TIMEOUT_S = 20


def download(hub_id: str, revision: str, with_code: bool, progress: Progress) -> dict[str, str]:
    """Returns the local `folder` and its `commit`. Without the hub, an earlier download is used."""
    import huggingface_hub as hub
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not sys.stderr.isatty():
        disable_progress_bars()
    try:
        info = hub.model_info(hub_id, revision=revision, timeout=_TIMEOUT_S)
    except GatedRepoError as error:
        raise SourceError(f"{hub_id} is gated: accept its terms on the hub, and set HF_TOKEN") from error
    except RevisionNotFoundError as error:
        raise SourceError(f"{hub_id} has no revision {revision!r}") from error
    except RepositoryNotFoundError as error:
        raise SourceError(
            f"{hub_id} is neither a local path nor a model on the hub; a private one needs HF_TOKEN"
        ) from error
    except Exception as error:
        cached = hub.try_to_load_from_cache(hub_id, "config.json", revision=revision)
        if not isinstance(cached, str):
            raise SourceError(
                f"{hub_id} is not a local path, and the hub cannot supply it: {first_line(error)}"
            ) from error
        progress("the hub cannot be reached; using the copy downloaded earlier")
        folder = Path(cached).parent
    else:
        progress(f"downloading {hub_id}")
        files = _needed_files([file.rfilename for file in info.siblings or []], with_code)
        try:
            folder = Path(hub.snapshot_download(hub_id, revision=revision, allow_patterns=files))
        except Exception as error:
            raise SourceError(f"downloading {hub_id} failed: {first_line(error)}") from error
    return {"folder": str(folder), "commit": folder.name}


def _needed_files(names: list[str], with_code: bool) -> list[str]:
    """Repositories often hold the same weights in five formats."""
    paths = [path for path in map(PurePosixPath, names) if path.parts[0] not in _OTHER_RUNTIMES]
    with_safetensors = {path.parent for path in paths if path.suffix == ".safetensors"}
    patterns = (*_SETTINGS, "*.safetensors", *(["*.py"] if with_code else []))
    return [
        str(path)
        for path in paths
        if any(fnmatch(path.name, pattern) for pattern in patterns)
        or (fnmatch(path.name, "pytorch_model*.bin") and path.parent not in with_safetensors)
    ]
