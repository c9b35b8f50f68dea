"""One folder or file in an object store. The library reads the credentials from each cloud's usual variables."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from ortserve.errors import ConfigError, StoreError, quoted

_URL = re.compile(r"(s3a?|gs|az|azure|abfss?)://([^/]*)/*(.*?)/*", re.IGNORECASE)
_PIECE_BYTES = 2**24  # each has its own time limit, which a whole model may exceed
_LIST_S, _TRANSFER_S = 10, 120
_SPECIAL_PARTS = {"", ".", ".."}


class StoredFile(NamedTuple):
    key: str  # from the top of the bucket
    size: int
    etag: str | None
    modified: datetime


def is_store_url(text: object) -> bool:
    return isinstance(text, str) and bool(_URL.fullmatch(text))


class Store:
    def __init__(self, url: str) -> None:
        """Contacts nobody yet."""
        match = _URL.fullmatch(url)
        if not (match and re.fullmatch(r"\w[\w.@-]*", match[2])) or _SPECIAL_PARTS & {*(match[3] or "x").split("/")}:
            shown = re.sub(r"//[^/]*:.*@", "//...@", url)  # it may hold a key
            raise ConfigError(f"expected a URL such as s3://bucket/models, not {quoted(shown, 200)}")
        self.bucket, self.prefix = f"{match[1].lower()}://{match[2]}", match[3]
        self.url = f"{self.bucket}/{self.prefix}".rstrip("/")
        self._client = cache(partial(_client, self.bucket))
        self.name = self.url.rpartition("/")[2]

    def files(self) -> dict[str, StoredFile]:
        """Those below the prefix, by their path from there."""
        with self._reporting("list"):
            listed = self._client(_LIST_S).list(self.prefix or None).collect()
        found = {each["path"].removeprefix(self.prefix).lstrip("/"): _stored(each) for each in listed}
        # Some tools mark a folder with an empty object.
        folders = {parent.as_posix() for name in found for parent in Path(name).parents}
        return {
            name: file
            for name, file in found.items()
            if name not in folders and _SPECIAL_PARTS.isdisjoint(re.split(r"[/\\]", name))
        }

    def files_named(self, endings: Sequence[str]) -> dict[str, StoredFile]:
        """Those whose key is the prefix itself with one of these endings, by their name."""
        found = {}
        for ending in endings if self.prefix else ():
            with self._reporting("read"), suppress(FileNotFoundError):
                found[self.name + ending] = _stored(self._client(_LIST_S).head(self.prefix + ending))
        return found

    def download(self, file: StoredFile, to: Path) -> bool:
        """Returns False if the object has changed since it was listed."""
        from obstore.exceptions import PreconditionError

        with to.open("wb") as stream:
            for start in range(0, file.size, _PIECE_BYTES):
                piece = (start, min(start + _PIECE_BYTES, file.size))
                with self._reporting("read"):
                    try:
                        content = (
                            self._client(_TRANSFER_S)
                            .get(file.key, options={"if_match": file.etag, "range": piece})
                            .bytes()
                        )
                    except (PreconditionError, FileNotFoundError):
                        return False
                stream.write(content)
            return stream.tell() == file.size

    def upload(self, name: str, file: Path) -> None:
        with self._reporting("write to"):
            self._client(_TRANSFER_S).put(f"{self.prefix}/{name}".lstrip("/"), file)

    def delete(self, file: StoredFile) -> None:
        with self._reporting("delete from"):
            self._client(_LIST_S).delete(file.key)

    @contextmanager
    def _reporting(self, verb: str) -> Iterator[None]:
        try:
            from obstore.exceptions import BaseError
        except ImportError:
            raise ConfigError(f"{self.url} needs the cloud extra: pip install 'ortserve[cloud]'") from None
        try:
            yield
        except (BaseError, OSError) as error:
            cause = " ".join(str(error).partition("Debug source")[0].split())
            if explained := re.search(r"(\d{3} [A-Z][\w ]+):.*<Message>(.*?)</Message>", cause):
                cause = f"{explained[2]} ({explained[1]})"
            raise StoreError(f"cannot {verb} {self.url}: {cause[:400]}") from error


def _client(bucket: str, timeout_s: float) -> Any:
    from obstore.store import from_url

    # Plain HTTP happens only if the user names such an endpoint. The library would retry for three minutes.
    return from_url(
        bucket,
        client_options={"allow_http": True, "timeout": timedelta(seconds=timeout_s)},
        retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=timeout_s)},
    )


def _stored(listed: Any) -> StoredFile:
    return StoredFile(listed["path"], listed["size"], listed["e_tag"], listed["last_modified"])
