"""Runs a client whose requirements conflict with ortserve's, in the venv that `make test-models` makes for it."""

import json
import subprocess
import textwrap

import pytest

from tests.support.zoo import ROOT

PYTHON = ROOT / ".venv-clients/bin/python"


def run_client(program, **given):
    """The program reads `given`, and sets `answer`."""
    if not PYTHON.exists():
        pytest.skip("there is no .venv-clients; run `make test-models`")
    whole = f"import json, sys\ngiven = json.load(sys.stdin)\n{textwrap.dedent(program)}\nprint(json.dumps(answer))"
    done = subprocess.run([PYTHON, "-c", whole], input=json.dumps(given), capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])
