"""The limits that a container or a systemd unit sets on this process."""

from collections.abc import Iterator
from pathlib import Path


def cgroup_values(controller: str, file: str, root: Path) -> Iterator[list[str]]:
    """The words of `file` for this process's cgroup and for each one above it, in either version of cgroups."""
    for line in text_of(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(group.lstrip("/"))
            yield from (text_of(mount / level / file).split() for level in (own, *own.parents))


def text_of(path: Path) -> str:
    """Empty if it cannot be read."""
    try:
        return path.read_text()
    except OSError:
        return ""
