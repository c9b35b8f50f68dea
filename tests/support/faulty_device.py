"""`ortserve`, on a device that fails when a file says so. Run it as a module, with the file as its first argument."""

import sys
from pathlib import Path

from ortserve.__main__ import main
from ortserve.runtime.ort import onnxruntime

DEAD = "CUDA failure 700: an illegal memory access was encountered"
OUT_OF_MEMORY = "Failed to allocate memory for requested buffer of size 1073741824"


def command(switch, *arguments):
    switch.write_text("")
    return [sys.executable, "-m", __name__, str(switch), "serve", *map(str, arguments), "--port", "0"]


def inject(switch):
    """While `switch` holds "dead", every run fails; while it holds "full", every batch of more than one row does."""
    session = onnxruntime().InferenceSession
    real_run = session.run

    def run(self, names, feeds, *options):
        state = switch.read_text()
        if state == "dead":
            raise RuntimeError(DEAD)
        if state == "full" and len(next(iter(feeds.values()))) > 1:
            raise RuntimeError(OUT_OF_MEMORY)
        return real_run(self, names, feeds, *options)

    session.run = run


if __name__ == "__main__":
    inject(Path(sys.argv.pop(1)))
    main()
