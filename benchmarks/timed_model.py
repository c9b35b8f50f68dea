"""`timed_model.py FILE ARGUMENTS...` is `ortserve ARGUMENTS...`, which keeps ONNX Runtime's CPU seconds in FILE."""

import sys
import time

import numpy as np

from ortserve.__main__ import main
from ortserve.runtime.ort import onnxruntime

if __name__ == "__main__":
    seconds = np.memmap(sys.argv.pop(1), np.float64, "w+", shape=1).data
    session = onnxruntime().InferenceSession
    real_run = session.run

    def run(*arguments):
        started = time.thread_time()
        outputs = real_run(*arguments)
        spent = time.thread_time() - started
        seconds[0] += spent
        return outputs

    session.run = run
    main()
