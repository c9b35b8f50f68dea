"""One folder or file in an object store. The library reads the credentials from each cloud's usual variables."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from ortserve.errors import ConfigError, StoreError, quoted

log = logging.getLogger(__name__)

_URL = re.compile(r"(s3a?|gs|az|azure|abfss?)://([^/]*)/*(.*?)/*", re.IGNORECASE)
_PIECE_BYTES = 2**24  # each piece has its own timeout, since a whole model may take longer than one
_LIST_S = 10
_TRANSFER_S = 120
_SPECIAL_PARTS = {"", ".", ".."}
_BAD_KEY = re.compile(r'Path "(.*?)" contained empty path segment|Error parsing Path "(.*?)": ', re.DOTALL)
_VARIABLE_PREFIXES = {"s3": "AWS_", "s3a": "AWS_", "gs": "GOOGLE_"}  # all other schemes are Azure's
_CLIENT_OPTIONS = (
    *("proxy_url", "proxy_ca_certificate", "proxy_excludes", "allow_http", "allow_invalid_certificates"),
    *("connect_timeout", "read_timeout", "pool_idle_timeout", "pool_max_idle_per_host", "randomize_addresses"),
    *("http1_only", "http2_only", "http2_keep_alive_interval", "http2_keep_alive_timeout"),
    *("http2_keep_alive_while_idle", "user_agent", "default_content_type"),
)


class StoredFile(NamedTuple):
    key: str  # from the top of the bucket
    size: int
    etag: str | None
    modified: datetime


def is_store_url(text: object) -> bool:
    return isinstance(text, str) and bool(_URL.fullmatch(text))


class Store:
    def __init__(self, url: str) -> None:
        """Only parses the URL, and makes no request."""
        match = _URL.fullmatch(url)
        if not (match and re.fullmatch(r"\w[\w.@-]*", match[2])) or _SPECIAL_PARTS & {*(match[3] or "x").split("/")}:
            shown = re.sub(r"//[^/]*:.*@", "//...@", url)  # it may hold a key
            raise ConfigError(f"expected a URL such as s3://bucket/models, not {quoted(shown, 200)}")
        self.bucket = f"{match[1].lower()}://{match[2]}"
        self.prefix = match[3]
        self.url = f"{self.bucket}/{self.prefix}".rstrip("/")
        self._client = cache(partial(_client, self.bucket))
        self.name = self.url.rpartition("/")[2]
        self._skipped_keys: set[str] = set()

    def files(self) -> dict[str, StoredFile]:
        """The files below the prefix, by their path relative to it."""
        with self._reporting("list"):
            listed = self._list(self.prefix)
        found = {each["path"].removeprefix(self.prefix).lstrip("/"): _stored(each) for each in listed}
        # Some tools mark a folder with an empty object.
        folders = {parent.as_posix() for name in found for parent in Path(name).parents}
        return {
            name: file
            for name, file in found.items()
            if name not in folders and _SPECIAL_PARTS.isdisjoint(re.split(r"[/\\]", name))
        }

    def files_named(self, endings: Sequence[str]) -> dict[str, StoredFile]:
        """The files whose key is the prefix itself with one of these endings, by their name."""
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

    def _list(self, folder: str) -> list[Any]:
        """The library fails a whole listing for one key such as `a//b`, so this goes around the folder that has it."""
        client = self._client(_LIST_S)
        with self._skipping_bad_key():
            return list(client.list(folder or None).collect())
        with self._skipping_bad_key():
            level = client.list_with_delimiter(folder or None)
            return [*level["objects"], *(each for inner in level["common_prefixes"] for each in self._list(inner))]
        # The bad key is right in this folder. "/" and "." sort before "0", and every letter and other digit after it.
        first = f"{folder}/0".lstrip("/")
        listed = list(client.list(folder or None, offset=first).collect())
        with suppress(FileNotFoundError):
            listed.append(client.head(first))
        return listed

    @contextmanager
    def _skipping_bad_key(self) -> Iterator[None]:
        from obstore.exceptions import BaseError

        try:
            yield
        except (BaseError, ValueError) as error:
            if (key := _bad_key(error)) is None:
                raise
            if not any(each.startswith(key) for each in self._skipped_keys):
                log.warning(
                    "%s has the key %s, which is no file's path, so it is left out", self.bucket, quoted(key, 200)
                )
                self._skipped_keys.add(key)

    @contextmanager
    def _reporting(self, verb: str) -> Iterator[None]:
        try:
            from obstore.exceptions import BaseError
        except ImportError:
            raise ConfigError(f"{self.url} needs the cloud extra: pip install 'ortserve[cloud]'") from None
        try:
            yield
        except (BaseError, OSError, ValueError) as error:
            if key := _bad_key(error):
                raise StoreError(
                    f"cannot {verb} {self.url}: the key {quoted(key, 200)} is no file's path; rename or delete it"
                ) from error
            cause = " ".join(str(error).partition("Debug source")[0].split())
            if explained := re.search(r"(\d{3} [A-Z][\w ]+):.*<Message>(.*?)</Message>", cause):
                cause = f"{explained[2]} ({explained[1]})"
            raise StoreError(f"cannot {verb} {self.url}: {cause[:400]}") from error


def _client(bucket: str, timeout_s: float) -> Any:
    from obstore.store import from_url

    # No retry starts after `retry_timeout`, so this allows one after a timeout. The library's is three minutes.
    return from_url(
        bucket,
        client_options=_client_options(bucket.partition(":")[0], timeout_s),
        retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=timeout_s * 1.5)},
    )


def _client_options(scheme: str, timeout_s: float) -> Any:
    """Reads these options from the environment, since the library ignores all their variables once it is given any."""
    prefix = _VARIABLE_PREFIXES.get(scheme, "AZURE_")
    # Plain HTTP happens only if the user names such an endpoint.
    options: dict[str, Any] = {"allow_http": True, "timeout": timedelta(seconds=timeout_s)}
    options |= {name: value for name in _CLIENT_OPTIONS if (value := os.environ.get(prefix + name.upper()))}
    if prefix == "AWS_" and (certificates := os.environ.get("AWS_CA_BUNDLE")):
        try:
            options["root_certificate"] = Path(certificates).read_bytes()
        except OSError as error:
            raise StoreError(f"AWS_CA_BUNDLE: {certificates} cannot be read: {error.strerror}") from error
    return options


def _bad_key(error: Exception) -> str | None:
    match = _BAD_KEY.search(str(error))
    return match and (match[1] or match[2])


def _stored(listed: Any) -> StoredFile:
    return StoredFile(listed["path"], listed["size"], listed["e_tag"], listed["last_modified"])
