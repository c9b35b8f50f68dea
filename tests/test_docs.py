"""The docs' links, and the guides' commands as a reader would run them."""

import ast
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.deploy.support import free_port
from tests.support.server import environment, running, wait_until
from tests.support.zoo import ROOT

PAGES = [*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")]
# A command block, unless a comment says that it is not run; and the output that follows it, if any.
STEP = re.compile(r"(?<! -->\n)^```sh\n(.*?)^```\n(?:\n```text\n(.*?)\n```)?", re.MULTILINE | re.DOTALL)
NEEDS_THE_HUB = ("semantic-search", "scoring-a-file", "making-it-faster", "subtitles")


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/**/*.md")), ids=lambda page: page.stem)
def test_python_examples_are_valid(page):
    for example in re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        compile(example, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)


@pytest.mark.slow
@pytest.mark.parametrize(
    "guide",
    [
        pytest.param(page, id=page.stem, marks=[pytest.mark.hub] * (page.stem in NEEDS_THE_HUB))
        for page in sorted((ROOT / "docs/guides").glob("*.md"))
    ],
)
def test_a_guide_prints_what_it_says(guide, tmp_path, cache, monkeypatch):
    text = guide.read_text().replace("127.0.0.1:8000", f"127.0.0.1:{(port := free_port())}")
    text = re.sub(r"(?<=[: ])8001\b", str(free_port()), text)
    for program in ("helm", "espeak-ng"):
        if f"{program} " in text and not shutil.which(program):
            pytest.skip(f"{program} is not on PATH")
    clone, work = tmp_path / "clone", tmp_path / "work"
    shutil.copytree(ROOT / "models", clone / "models")
    shutil.copytree(ROOT / "deploy", work / "deploy")  # the Kubernetes guide works in a copy of the clone
    cloned = set(clone.rglob("*"))
    monkeypatch.chdir(work)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = {"PATH": path, "ORTSERVE_PORT": str(port), "CLONE": str(clone)}

    def prints(commands, expected):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": 600}
        done = subprocess.run(["bash", "-e", "-o", "pipefail", "-c", commands], env=environment(cache, env), **options)
        assert done.returncode == 0, done.stdout
        print(done.stdout)
        return re.search(".*".join(map(re.escape, re.split(r"\s*\.\.\.\s*", expected))), done.stdout, re.DOTALL)

    assert any(expected for _, expected in STEP.findall(text))
    with ExitStack() as servers:
        for commands, expected in STEP.findall(text):
            if commands.startswith("ortserve serve"):
                servers.enter_context(running(shlex.split(commands), cache=cache, env=env))
            elif commands.startswith("curl") and expected:  # a reader waits for an edit to be loaded
                wait_until(lambda commands=commands, expected=expected: prints(commands, expected), 120)
            else:
                assert prints(commands, expected), commands
    assert set(clone.rglob("*")) == cloned
