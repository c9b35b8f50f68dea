"""An export silences its own thread and no other."""

import logging
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from logging.handlers import BufferingHandler

import pytest
import torch

from ortserve.convert.quiet import quiet
from tests.support.wrapping import CPU, random, wrap

log = logging.getLogger("host")


def speak(text):
    log.error(text)
    warnings.warn(text, stacklevel=1)
    print(text, file=sys.stderr)


@pytest.fixture
def heard(capsys):
    """A function that returns the logs, the warnings and the lines of stderr so far."""
    log.addHandler(handler := BufferingHandler(100))
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield lambda: (
            [record.msg for record in handler.buffer],
            [str(each.message) for each in caught],
            capsys.readouterr().err.splitlines(),
        )
    log.removeHandler(handler)


def test_another_thread_is_heard_during_an_export_and_the_exporting_one_is_not(heard):
    def forward(x):
        if torch.compiler.is_exporting():
            speak("exporter")
            (thread := threading.Thread(target=speak, args=["host"])).start()
            thread.join()
        return x + 1

    wrap(forward, provider_options=CPU)(random(2))
    speak("afterwards")
    assert heard() == (["host", "afterwards"],) * 3


def test_quiet_threads_may_finish_in_any_order_and_leave_nothing_behind(heard):
    before = sys.stderr, logging.Logger.isEnabledFor, list(warnings.filters)
    first, second = quiet(verbose=False), quiet(verbose=False)
    with ThreadPoolExecutor(1) as other:
        first.__enter__()
        other.submit(second.__enter__).result()
        first.__exit__(None, None, None)
        speak("finished")
        other.submit(speak, "still exporting").result()
        other.submit(second.__exit__, None, None, None).result()
    assert heard() == (["finished"],) * 3
    assert (sys.stderr, logging.Logger.isEnabledFor, warnings.filters) == before


def test_what_the_host_sets_up_during_an_export_stays(heard):
    with quiet(verbose=False):
        kept = sys.stderr
        warnings.filterwarnings("ignore", "unwanted")
    warnings.warn("unwanted", stacklevel=1)
    print("late", file=kept, flush=True)
    assert heard() == ([], [], ["late"])


def test_a_failed_export_ends_the_silence(heard):
    with pytest.raises(ZeroDivisionError), quiet(verbose=False), quiet(verbose=False):
        _ = 1 / 0
    speak("afterwards")
    assert heard() == (["afterwards"],) * 3
