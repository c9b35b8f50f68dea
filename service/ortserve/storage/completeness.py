"""Whether a downloaded model has all of its files, as far as its own checksums tell."""

import re
from pathlib import Path

from ortserve.bundle.folder import PROBES_FILE, Bundle
from ortserve.bundle.identity import file_hash
from ortserve.config.source import MANIFEST_FILE
from ortserve.errors import BundleError, quoted

CHECKSUMS_FILE = "SHA256SUMS"
_CHECKSUM_LINE = re.compile(r"([0-9a-fA-F]{64}) [ *]?(.+)")


def missing_part(folder: Path) -> str | None:
    bundles = {file.parent for name in (MANIFEST_FILE, f"*{PROBES_FILE}") for file in folder.rglob(name)}
    problems = [*map(_damage, bundles), *map(_mismatch, folder.rglob(CHECKSUMS_FILE))]
    return next(filter(None, problems), None)


def _damage(folder: Path) -> str | None:
    try:
        damage = Bundle(folder).damage()
    except BundleError as error:
        damage = error
    return f"its files are not those that {MANIFEST_FILE} lists" if damage else None


def _mismatch(checksums: Path) -> str | None:
    """The file is as `sha256sum` writes it."""
    for line in filter(str.strip, checksums.read_text("utf-8-sig", "replace").splitlines()):
        if not (match := _CHECKSUM_LINE.fullmatch(line.strip())):
            return f"{CHECKSUMS_FILE} has the line {quoted(line)}, which is not a checksum and a name"
        file = checksums.parent / match[2]
        if file != checksums and not (file.is_file() and file_hash(file) == match[1].lower()):
            return f"{quoted(match[2])} is missing, or is not the file that {CHECKSUMS_FILE} lists"
    return None
