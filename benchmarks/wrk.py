"""Load from wrk, for servers so quick that a Python client would be the limit."""

import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

_SCRIPT = """
local requests, at = {}, 0
function init(arguments)
  for body in io.lines(arguments[1]) do
    requests[#requests + 1] = wrk.format("POST", nil, {["Content-Type"] = "application/json"}, body)
  end
end
function request()
  at = at % #requests + 1
  return requests[at]
end
"""


class Answered(NamedTuple):
    requests: int
    per_second: float


def run_wrk(port: int, bodies: Sequence[str], connections: int, seconds: int = 5) -> Answered:
    """Posts the bodies to /predict in turn. Each must be one line."""
    if not shutil.which("wrk"):
        sys.exit("this needs wrk, as in `apt install wrk` or `brew install wrk`")
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "post.lua")).write_text(_SCRIPT)
        (lines := Path(folder, "bodies")).write_text("\n".join(bodies))
        command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "-s", script]
        command += [f"http://127.0.0.1:{port}/predict", "--", lines]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    if "Non-2xx" in output:
        sys.exit(output)
    return Answered(
        int(re.search(r"(\d+) requests in", output)[1]), float(re.search(r"Requests/sec: +(\S+)", output)[1])
    )
