import re
from pathlib import Path

from covey.cli import SUBCOMMANDS

PAGE = (Path(__file__).parents[2] / "docs/command-line.md").read_text()


def test_the_examples_run(covey):
    first, second = (covey.shell(script) for script in re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL))
    assert first.returncode == second.returncode == 0, first.stderr + second.stderr
    assert "100 of 100 done" in first.stdout and first.stdout.endswith("\n144\n")
    assert second.stdout.endswith("\n1\n2\n3\n4\n")


def test_help_has_examples_and_the_page_has_every_command_and_flag(covey):
    overview = covey("--help").stdout
    for name, child in [(name, covey.spawn(name, "--help")) for name in SUBCOMMANDS]:
        flags, _, examples = covey.finish(child, 0).stdout.partition("examples:")
        assert f"\n  {name} " in overview and f"covey {name}" in examples and f"`{name}`" in PAGE
        assert [flag for flag in re.findall(r"--\w[\w-]*", flags) if flag not in PAGE] == []
