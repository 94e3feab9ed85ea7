"""The manual's examples run. Each page gets an empty directory with a copy of examples/, and its blocks go in order.

| Fence                  | The block is                                                                              |
| ---------------------- | ----------------------------------------------------------------------------------------- |
| ```sh, ```python       | run as a script, which must succeed, or fail if it is marked as in ```sh fails            |
| ```yaml title="a.yaml" | saved under that name, whatever its language                                              |
| ```text output         | what the last script printed, on either stream: these lines in order; `...` is any text   |
| ```sh not-run, others  | left alone                                                                                |
"""

import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from covey.cli import SUBCOMMANDS

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
INTERPRETERS = {"sh": ["bash", "-eo", "pipefail"], "python": [sys.executable]}


def blocks_of(page):
    for _, info, text in re.findall(r"^( *)```(.*)\n((?s:.*?))^\1```$", PAGES[page], re.MULTILINE):
        language, *marks = info.split() or [""]
        title = re.search(r'title="(.+)"', info)
        if title or "output" in marks or (language in INTERPRETERS and "not-run" not in marks):
            yield language, marks, title and title[1], textwrap.dedent(text)


def run_example(language, text, fails):
    script, log = Path("example.sh" if language == "sh" else "example.py"), Path("../printed")
    script.write_text(text)
    with log.open("w") as file:  # A pipe would stay open for as long as anything that the example left running.
        done = subprocess.run([*INTERPRETERS[language], script], stdin=subprocess.DEVNULL, stdout=file, stderr=file)
    printed = log.read_text(errors="replace")
    assert bool(done.returncode) == fails, f"{text}\nexited with {done.returncode}:\n{printed}"
    return printed


@pytest.mark.parametrize("page", [page for page in PAGES if any(blocks_of(page))])
def test_the_examples_run(covey, monkeypatch, page):
    shutil.copytree(ROOT / "examples", "page/examples")
    monkeypatch.chdir("page")
    printed = ""
    for language, marks, title, text in blocks_of(page):
        if title:
            Path(title).parent.mkdir(parents=True, exist_ok=True)
            Path(title).write_text(text)
            Path(title).chmod(0o755 if text.startswith("#!") else 0o644)
        elif "output" in marks:
            rest = (" ".join(line.split()) for line in printed.splitlines())
            for line in text.splitlines():
                pattern = ".*".join(map(re.escape, " ".join(line.split()).split("...")))
                found = pattern in ("", ".*") or any(re.fullmatch(pattern, each) for each in rest)
                assert found, f"{line!r} is not in its place in:\n{printed}"
        else:
            printed = run_example(language, text, "fails" in marks)


@pytest.mark.parametrize("name", SUBCOMMANDS)
def test_help_has_examples_and_the_manual_has_every_command_and_flag(covey, name):
    flags, _, examples = covey(name, "--help").stdout.partition("examples:")
    manual = "\n".join(PAGES.values())
    assert f"covey {name}" in examples and f"covey {name}" in manual
    assert [flag for flag in re.findall(r"--\w[\w-]*", flags) if flag not in manual] == []


def test_the_overview_lists_every_command(covey):
    assert re.findall(r"^  (\w+)  ", covey("--help").stdout, re.MULTILINE) == list(SUBCOMMANDS)
