from importlib.metadata import version
from pathlib import Path


def test_bash_completes_commands_flags_and_files(covey):
    Path("sweep.yaml").touch()
    lines = "covey sta", "covey tasks --st", "covey run sw", "covey completion z"
    script = """
        set +e; source <(covey completion bash)
        function=$(complete -p covey | sed 's/.*-F //; s/ .*//')
        try() { COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)); $function 2>/dev/null; echo "${COMPREPLY[@]}"; }
    """
    printed = covey.shell(script + "\n".join(f"try {line}" for line in lines)).stdout
    assert printed.splitlines() == ["start status", "--state", "sweep.yaml", "zsh"]


def test_other_shells_get_a_script(covey):
    assert covey("completion", "zsh").stdout.startswith("#compdef covey")
    assert "complete -c covey" in covey("completion", "fish").stdout
    assert "bash" in covey("completion", "csh", status=2).stderr


def test_the_version(covey):
    assert covey("--version").stdout == f"covey {version('covey')}\n"
