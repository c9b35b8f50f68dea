"""Headless Firefox, over WebDriver BiDi. Playwright drives only its own build, which Debian does not have."""

import json
import re
import shutil
import subprocess
from contextlib import closing, contextmanager

import pytest
import websocket

from tests.support.server import wait_until

_PREFERENCES = 'user_pref("network.dns.disabled", true);'  # it would look for updates and blocklists


class Firefox:
    """One tab, with the few methods of Playwright's page that the tests of photos need."""

    def __init__(self, connection):
        self._connection = connection
        self._send("session.new", capabilities={})
        self._tab = self._send("browsingContext.create", type="tab")["context"]

    def goto(self, url):
        self._send("browsingContext.navigate", context=self._tab, url=url, wait="complete")

    def evaluate(self, expression):
        return json.loads(self._run(f"(async () => JSON.stringify((await ({expression})) ?? null))()")["value"])

    def set_input_files(self, selector, file):
        node = self._run(f"document.querySelector({json.dumps(selector)})")
        self._send("input.setFiles", context=self._tab, element={"sharedId": node["sharedId"]}, files=[str(file)])

    def _run(self, expression):
        outcome = self._send("script.evaluate", expression=expression, target={"context": self._tab}, awaitPromise=True)
        assert outcome["type"] == "success", outcome
        return outcome["result"]

    def _send(self, method, **params):
        self._connection.send(json.dumps({"id": 1, "method": method, "params": params}))
        reply = json.loads(self._connection.recv())
        assert reply["type"] == "success", reply
        return reply["result"]


@contextmanager
def running_firefox(profile):
    if not (program := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("Firefox is not on PATH")
    (profile / "user.js").write_text(_PREFERENCES)
    command = [program, "--headless", "--no-remote", "--profile", profile, "--remote-debugging-port", "0"]
    with (log := profile / "log").open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output)
    try:
        url = wait_until(lambda: re.search(r"listening on (ws://\S+)\n", log.read_text()))[1]
        with closing(websocket.create_connection(f"{url}/session", timeout=60, suppress_origin=True)) as connection:
            yield Firefox(connection)
    finally:
        process.terminate()
        process.wait(60)
