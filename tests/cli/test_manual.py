"""These tests run the manual's examples, and check that its reference is complete and that its links resolve.

Each page gets an empty directory with a copy of examples/, and its code blocks are taken in order:

| Fence                  | The block is                                                                              |
| ---------------------- | ----------------------------------------------------------------------------------------- |
| ```sh, ```python       | run as a script, which must succeed, or fail if it is marked as in ```sh fails            |
| ```yaml title="a.yaml" | saved under that name, whatever its language                                              |
| ```text output         | what the last script printed, on either stream: these lines in order; `...` is any text   |
| ```sh not-run, others  | left alone                                                                                |

The reference is compared with tests/interface.txt, which another test keeps equal to what covey really offers.
After a change to the task options or to a stored structure, run this file as a script. That renews the tables in
docs/reference/options.md and docs/journal.md.
"""

import ast
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import get_args

import msgspec
import pytest

from covey import policies
from covey.core.task_table import TRANSITIONS, TaskState
from covey.model.file_ops import FileOp
from covey.model.journal_records import Record
from covey.model.options import OPTIONS
from covey.model.task_spec import CommandWithFiles, FunctionWithFiles, SlurmScript

ROOT = Path(__file__).parents[2]
MANUAL = ["README.md", *sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md"))]
OTHER_PAGES = ["CONTRIBUTING.md", "examples/README.md", "benchmarks/README.md", "tests/cluster/README.md"]
OPTIONS_PAGE = "docs/reference/options.md"
JOURNAL_PAGE = "docs/journal.md"
INTERFACE = (ROOT / "tests/interface.txt").read_text().splitlines()
COMMANDS = list(dict.fromkeys(line.split()[1] for line in INTERFACE if line.startswith("covey ")))
INTERPRETERS = {"sh": ["bash", "-eo", "pipefail"], "python": [sys.executable]}
CODE_BLOCK = re.compile(r"^( *)```(.*)\n((?s:.*?))^\1```$", re.MULTILINE)

# Only covey's own processes use these variables. Every other one belongs in docs/reference/environment.md.
INTERNAL_VARIABLES = {
    *("COVEY_GANG", "COVEY_RANKS_PORT", "COVEY_HOSTS_OF_OTHERS"),
    "COVEY_BASH_ENV",
    "COVEY_COPY",
    "COVEY_DRIVER",
    "COVEY_END",
    *("COVEY_HOST", "COVEY_VIA"),
    *("COVEY_JOB", "COVEY_FLUX_JOB", "COVEY_SET_ASIDE"),
    "COVEY_JOB_NODES",
    "COVEY_LEADER",
    "COVEY_LEVEL",
    "COVEY_LOGIN_PATH",
    "COVEY_PILOT_ENDS",
    "COVEY_RELAY",
    "COVEY_SITE",
    "COVEY_SLURM_JOB",
    "COVEY_SPACE",
    "COVEY_SPAWNER",
    "COVEY_STAND_INS",
    "COVEY_TEAM",
    "COVEY_WORKER",
}


def read(page):
    return (ROOT / page).read_text()


def prose(page):
    """Return the page without its code blocks."""
    return CODE_BLOCK.sub("", read(page))


def section(page, title):
    """Return the text under a second-level heading, up to the next such heading."""
    _, heading, rest = prose(page).partition(f"\n## {title}\n")
    assert heading, f'{page} has no section "{title}"'
    return rest.partition("\n## ")[0]


def code_spans(text):
    return re.findall(r"`([^`]+)`", text)


def first_cells(text):
    """Return the code spans in the first column of every table in the text."""
    cells = re.findall(r"^\| (.*?) \|", text, re.MULTILINE)
    return [span for cell in cells for span in code_spans(cell)]


def examples_of(page):
    """Yield the language, the marks, the file name and the text of each code block that takes part in the test."""
    for _, info, text in CODE_BLOCK.findall(read(page)):
        language, *marks = info.split() or [""]
        title = re.search(r'title="(.+)"', info)
        file_name = title[1] if title else None
        is_script = language in INTERPRETERS and "not-run" not in marks
        if file_name or is_script or "output" in marks:
            yield language, marks, file_name, textwrap.dedent(text)


def save_example(file_name, text):
    path = Path(file_name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755 if text.startswith("#!") else 0o644)


def run_example(language, text, fails):
    """Run a script, and return what it printed on both streams."""
    script = Path("example.sh" if language == "sh" else "example.py")
    script.write_text(text)
    log = Path("../printed")
    with log.open("w") as file:  # A pipe would stay open for as long as anything that the example left running.
        done = subprocess.run([*INTERPRETERS[language], script], stdin=subprocess.DEVNULL, stdout=file, stderr=file)
    printed = log.read_text(errors="replace")
    assert bool(done.returncode) == fails, f"{text}\nexited with {done.returncode}:\n{printed}"
    return printed


def check_output(expected, printed):
    """Require the expected lines to occur in order, whatever their spacing."""
    unread = (" ".join(line.split()) for line in printed.splitlines())
    for line in expected.splitlines():
        line = " ".join(line.split())
        if line in ("", "..."):
            continue
        pattern = ".*".join(re.escape(part) for part in line.split("..."))
        assert any(re.fullmatch(pattern, each) for each in unread), f"{line!r} is not in its place in:\n{printed}"


def pages_with_examples():
    for page in MANUAL:
        if texts := [text for *_, text in examples_of(page)]:
            has_large_library = re.search(r"(import|from) (torch|dask|sklearn)\b", "".join(texts))
            yield pytest.param(page, marks=[pytest.mark.integration] if has_large_library else [])


@pytest.mark.parametrize("page", list(pages_with_examples()))
def test_the_examples_run(covey, monkeypatch, page):
    shutil.copytree(ROOT / "examples", "page/examples")
    monkeypatch.chdir("page")
    printed = ""
    for language, marks, file_name, text in examples_of(page):
        if file_name:
            save_example(file_name, text)
        elif "output" in marks:
            check_output(text, printed)
        else:
            printed = run_example(language, text, "fails" in marks)


def test_the_overview_lists_every_command(covey):
    assert re.findall(r"^  (\w+)  ", covey("--help").stdout, re.MULTILINE) == COMMANDS


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_examples_and_no_flag_that_the_reference_lacks(covey, command):
    usage, _, examples = covey(command, "--help").stdout.partition("examples:")
    assert f"covey {command}" in examples
    offered = set(re.findall(r"^  (?:-\w(?: \S+)?, )?(--[\w-]+)", usage, re.MULTILINE))
    assert offered - documented_words(command) == {"--help"}


def documented_words(command):
    """Return the flags and subcommands that the reference lists under this command."""
    text = section("docs/reference/commands.md", f"covey {command}")
    return {span.split()[0] for span in first_cells(text)}


@pytest.mark.parametrize("command", COMMANDS)
def test_the_reference_lists_exactly_the_flags_of_each_command(command):
    lines = [line.split() for line in INTERFACE if line.startswith(f"covey {command} ") and ": " not in line]
    assert documented_words(command) == {word for _, _, word in lines}


def test_the_reference_has_every_json_key_under_its_command():
    missing = []
    for command, path in re.findall(r"^(covey \w+) --json: (.*)", "\n".join(INTERFACE), re.MULTILINE):
        key = path.rpartition(".")[2]
        if key not in code_spans(section("docs/reference/json.md", command)):
            missing.append(f"{command}: {path}")
    assert missing == []
    pilot_keys = next(line for line in INTERFACE if line.startswith("pilots() has ")).split()[2:]
    assert set(first_cells(section("docs/reference/json.md", "covey pilot list"))) == set(pilot_keys)


def test_the_reference_has_every_task_option():
    options = {line.removeprefix("option ") for line in INTERFACE if line.startswith("option ")}
    assert options - set(first_cells(prose(OPTIONS_PAGE))) == set()


def options_table():
    """Return the table of options that the source gives, in Markdown."""
    lines = ["| Option | Flag | Meaning |", "| --- | --- | --- |"]
    for option in OPTIONS.values():
        sentences = [option.manual]
        if option.refused_for:
            sentences.append(f"It is refused for {listed(option.refused_for)}.")
        if option.no_effect_on:
            sentences.append(f"It has no effect on {listed(option.no_effect_on)}.")
        meaning = " ".join(sentences)
        flag = f"--{option.name} {option.metavar}".strip()
        lines.append(f"| `{option.name}` | `{flag}` | {meaning} |")
    return "\n".join(lines)


def listed(ways):
    *others, last = ways
    return f"{', '.join(others)} and {last}" if others else last


def renewed_options_page():
    """Return the page of options, with the table that the source gives between its two markers."""
    before, rest = read(OPTIONS_PAGE).split("<!-- options -->\n")
    _, after = rest.split("<!-- /options -->\n")
    return f"{before}<!-- options -->\n{options_table()}\n<!-- /options -->\n{after}"


def test_the_table_of_options_is_the_one_in_the_source():
    assert read(OPTIONS_PAGE) == renewed_options_page(), "renew it with: python tests/cli/test_manual.py"


def stored_structures():
    """Return the structures that journal records hold at any depth, those that are encoded within bytes included."""
    found = {}

    def visit(kind):
        if isinstance(kind, msgspec.inspect.StructType):
            if kind.cls not in found:
                found[kind.cls] = None
                for field in kind.fields:
                    visit(field.type)
        elif isinstance(kind, msgspec.inspect.Type):
            for part in msgspec.structs.astuple(kind):
                for each in part if isinstance(part, tuple) else [part]:
                    visit(each)

    for kind in msgspec.inspect.multi_type_info([Record, FileOp]):
        visit(kind)
    never_stored = (FunctionWithFiles, CommandWithFiles, SlurmScript)
    return [each for each in found if each not in get_args(Record) and each not in never_stored]


def renewed_journal_page():
    rows = ["| Structure | Tag | Fields |", "| --- | --- | --- |"]
    for structure in stored_structures():
        tag = structure.__struct_config__.tag
        rows.append(
            f"| `{structure.__name__}` | {f'`{tag}`' if tag else ''} | {', '.join(structure.__struct_fields__)} |"
        )
    before, _, after = re.split(r"<!-- /?structures -->\n", read(JOURNAL_PAGE))
    return before + "\n".join(["<!-- structures -->", *rows, "<!-- /structures -->", after])


def test_the_journal_page_lists_the_fields_of_every_record_and_structure():
    assert read(JOURNAL_PAGE) == renewed_journal_page(), "run tests/cli/test_manual.py as a script to renew it"
    for record in get_args(Record):
        assert f"| `{record.__struct_config__.tag}` | {', '.join(record.__struct_fields__)} |" in read(JOURNAL_PAGE)


def test_the_architecture_page_has_the_transitions_that_the_code_enforces():
    rows = re.findall(rf"^\| ({'|'.join(TaskState)}) \|.*\| ([\w, ]+) \|$", read("docs/architecture.md"), re.MULTILINE)
    assert {state: set(TaskState if after == "any" else after.split(", ")) for state, after in rows} == TRANSITIONS


@pytest.mark.parametrize("page", ["CONTRIBUTING.md", "docs/architecture.md", JOURNAL_PAGE])
def test_every_source_file_that_a_page_names_exists(page):
    paths = re.findall(r"`([a-z_0-9/]+\.py)`", read(page))
    missing = [path for path in paths if not (ROOT / path).exists() and not (ROOT / "src/covey" / path).exists()]
    assert paths and missing == []


def short_name(name):
    return name.removeprefix("covey.").removeprefix("policies.")


def spellings(line):
    """Return the ways in which the reference may write a Python name from interface.txt.

    A class may appear by its name or with its arguments, and a policy's member may appear under a base class.
    """
    if line.startswith("class "):
        return {short_name(line.removeprefix("class ").partition("(")[0])}
    name = short_name(re.sub(r"\(self(, )?", "(", line))
    member = re.fullmatch(r"(\w+)(\..*)", name)
    if member and member[1] in policies.__all__:
        policy = getattr(policies, member[1])
        bases = [base for base in policies.__all__ if issubclass(policy, getattr(policies, base))]
        return {base + member[2] for base in bases}
    return {name}


def test_the_reference_has_every_python_name_with_its_signature():
    text = prose("docs/reference/python.md") + prose("docs/reference/policies.md")
    documented = {short_name(span) for span in code_spans(text)}
    owners = {re.split(r"[.(]", span)[0] for span in documented}
    missing = []
    for line in INTERFACE:
        if line.startswith(("covey ", "option ", "pilots() ", "pilot ", "yaml ", "variable ", "mcp ", "snakemake ")):
            continue
        known = owners if line.startswith("class ") else documented
        if not spellings(line) & known:
            missing.append(line)
    assert missing == []


@pytest.fixture(scope="module")
def source_strings():
    """Return every string in covey's source. An f-string counts as the pieces between its fields."""
    strings = []
    for path in ROOT.glob("src/covey/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                strings.append(node.value)
            elif isinstance(node, ast.Constant) and isinstance(node.value, bytes):
                strings.append(node.value.decode(errors="replace"))
    return "\n".join(strings)


def test_the_reference_has_every_variable_that_users_can_meet(source_strings):
    variable = re.compile(r"\bCOVEY_[A-Z_]*[A-Z]")
    listed = set(variable.findall(" ".join(first_cells(prose("docs/reference/environment.md")))))
    in_the_manual = {name for page in MANUAL for name in variable.findall(read(page))}
    in_the_source = set(variable.findall(source_strings))
    assert (in_the_source | in_the_manual) - INTERNAL_VARIABLES - listed == set()


def test_the_messages_in_the_trouble_shooting_page_are_real(source_strings):
    tables = re.findall(r"^\| Message \|.*\n(?:\|.*\n)+", prose("docs/troubleshooting.md"), re.MULTILINE)
    messages = first_cells("".join(tables))
    assert messages
    pieces = [piece.strip() for message in messages for piece in message.split("...")]
    assert [piece for piece in pieces if piece not in source_strings] == []


def anchors_of(page):
    """Return the anchors that GitHub makes of the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    """Yield the file and the anchor of each relative link in the page. The anchor may be empty."""
    for target in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if "://" in target:
            continue
        path, _, anchor = target.partition("#")
        file = (ROOT / page).parent / path if path else ROOT / page
        yield file.resolve(), anchor


@pytest.mark.parametrize("page", MANUAL + OTHER_PAGES)
def test_every_link_resolves(page):
    broken = []
    for file, anchor in links_of(page):
        if not file.exists() or (anchor and anchor not in anchors_of(file)):
            broken.append(f"{file}#{anchor}")
    assert broken == []


def test_the_index_links_to_every_page():
    linked = {file for file, _ in links_of("docs/README.md")}
    pages = [page for page in MANUAL if Path(page).name != "README.md"]
    assert [page for page in pages if (ROOT / page).resolve() not in linked] == []


def test_every_page_that_the_code_names_exists():
    missing = []
    for folder in ("src", "benchmarks", "examples"):
        for path in ROOT.glob(f"{folder}/**/*.py"):
            named = re.findall(r"\bdocs/[\w/-]+\.md", path.read_text())
            missing += [f"{path}: {page}" for page in named if not (ROOT / page).exists()]
    assert missing == []


if __name__ == "__main__":
    (ROOT / OPTIONS_PAGE).write_text(renewed_options_page())
    (ROOT / JOURNAL_PAGE).write_text(renewed_journal_page())
