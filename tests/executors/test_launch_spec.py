"""Starting a program from a launch spec: wrappers, the search of the PATH, and files without a #! line."""

import errno
import os
from pathlib import Path

import pytest

from covey.system.launch_spec import LaunchCache, LaunchSpec, find_program, spawn


def script(path, text):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(text)
    os.chmod(path, 0o755)


def output_of(spec, wrappers=(), cache=None):
    read_end, write_end = os.pipe()
    with open(read_end, "rb") as output:
        try:
            pid = spawn(spec.replace(streams=(None, write_end, None)), wrappers, cache)
        finally:
            os.close(write_end)
        printed = output.read()
    os.waitpid(pid, 0)
    return printed


def test_the_first_wrapper_is_the_innermost(workdir):
    def setting(value):
        return lambda spec: spec.replace(argv=[b"env", b"WHO=" + value, *spec.argv])

    spec = LaunchSpec([b"printenv", b"WHO"], {})
    assert output_of(spec, [setting(b"inner"), setting(b"outer")]) == b"inner\n"
    assert spec.argv == [b"printenv", b"WHO"]


def test_a_program_is_found_on_the_specs_path_from_the_specs_directory(workdir):
    script("there/greet", "#!/bin/sh\necho found\n")
    assert output_of(LaunchSpec([b"greet"], {b"PATH": b"."}, cwd=os.fsencode(workdir / "there"))) == b"found\n"


def test_a_new_cache_sees_a_program_that_now_comes_first(workdir):
    script("second/greet", "#!/bin/sh\necho second\n")
    spec, cache = LaunchSpec([b"greet"], {b"PATH": b"first:second"}), LaunchCache()
    assert output_of(spec, cache=cache) == b"second\n"
    script("first/greet", "#!/bin/sh\necho first\n")
    assert output_of(spec, cache=cache) == b"second\n"
    assert output_of(spec, cache=LaunchCache()) == b"first\n"


def test_only_slurms_rules_look_in_the_working_directory(workdir):
    script("greet", "#!/bin/sh\n")
    spec = LaunchSpec([b"greet"], {b"PATH": b"/bin"})
    with pytest.raises(FileNotFoundError, match=r"put \./ before"):
        find_program(spec)
    assert find_program(spec.replace(like_shell=False)) == b"./greet"


def test_only_a_shells_rules_run_a_file_without_an_interpreter_line(workdir):
    script("plain", "echo $1\n")
    spec = LaunchSpec([b"./plain", b"ran"], {})
    assert output_of(spec) == b"ran\n"
    with pytest.raises(OSError) as caught:
        output_of(spec.replace(like_shell=False))
    assert caught.value.errno == errno.ENOEXEC
