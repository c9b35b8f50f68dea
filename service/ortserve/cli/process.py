"""Sets up a process that makes predictions: the server, one of its workers, or `ortserve predict`."""

import faulthandler
import gc
import sys
import threading
import time

from ortserve.pipeline.memory import MemoryBudget
from ortserve.runtime.memory import return_large_blocks_at_once, trim_heap

_SWITCH_S = 0.0005  # while another thread runs Python, the event loop waits this long for the GIL at every event
_LOOK_EVERY_S = 0.1
_LINGER_S = 1
_BUSY_SHARE = 1 / 8  # of the memory for requests
# New objects between garbage collections. The second threshold exceeds what a few hundred waiting requests hold.
_USUAL_THRESHOLD = gc.get_threshold()[0]
_SMALL_REQUESTS_THRESHOLD = 30_000


def prepare_to_run() -> None:
    faulthandler.enable()  # a crash in native code then logs where each thread was
    return_large_blocks_at_once()
    sys.setswitchinterval(_SWITCH_S)


def prepare_to_serve(memory: MemoryBudget) -> None:
    prepare_to_run()
    threading.Thread(target=_keep_memory_tidy, args=(memory,), name="trim", daemon=True).start()


def _keep_memory_tidy(memory: MemoryBudget) -> None:
    """Trims the heap while requests hold much memory, and adapts how often garbage is collected.

    glibc keeps freed small blocks, so without trimming, a burst of large blocks would come on top of an earlier burst.

    Python's usual collections cost a seventh of each small request, but rarer ones would let large garbage pile up.
    """
    trim_until = 0.0
    collect_until = 0.0
    growths = 0
    while True:
        now = time.monotonic()
        if memory.used_bytes > memory.limit_bytes * _BUSY_SHARE:
            trim_until = now + _LINGER_S
        if memory.large_growths != growths:
            collect_until = now + _LINGER_S
            growths = memory.large_growths
        gc.set_threshold(_USUAL_THRESHOLD if now < collect_until else _SMALL_REQUESTS_THRESHOLD)
        if now < trim_until:
            trim_heap()
        time.sleep(_LOOK_EVERY_S)
