"""Sets up a process that serves requests: the server, or one of its workers."""

import faulthandler
import gc
import sys
import threading

from ortserve.runtime.memory import return_large_blocks_at_once
from ortserve.serving.memory import MemoryBudget

_SWITCH_S = 0.0005  # beside a thread that runs Python, the event loop waits this long for the GIL, for every event
# More than a few hundred waiting requests hold. At Python's 700, looking them over costs a seventh of each request.
_OBJECTS_BETWEEN_COLLECTIONS = 30_000


def prepare_to_serve(memory: MemoryBudget) -> None:
    faulthandler.enable()  # a crash in native code then logs where each thread was
    return_large_blocks_at_once()
    sys.setswitchinterval(_SWITCH_S)
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    threading.Thread(target=memory.keep_heap_trimmed, name="trim", daemon=True).start()
