"""Job scripts, and calls to a batch system's programs."""

import math
import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from shlex import join, quote

from covey.model.errors import InputError, RunError
from covey.model.pilots import Options
from covey.sites.variables import ENDS, LOGIN_PATH, without_stand_ins

TIMEOUT = 120.0
Launch = tuple[list[str], dict[str, str]]


def prelude(options: Options, login: bool) -> list[str]:
    """What a job does before its command. `login` tells that it has not simply inherited the environment."""
    lines = [f'export {LOGIN_PATH}="$PATH"'] if login else []
    if "walltime" in options:
        lines.append(f"export {ENDS}=$(($(date +%s) + {math.ceil(options['walltime'])}))")
    for line in options.get("setup", ()):
        blame = quote(f"covey: this set-up line failed: {line}")
        lines.append(f'eval {quote(line)} </dev/null || {{ set -- $?; printf "%s\\n" {blame} >&2; exit "$1"; }}')
    return lines


def exec_line(words: Sequence[str], python: str) -> str:
    program = python or words[0]
    first = f"~/{quote(program[2:])}" if program.startswith("~/") else quote(program)
    return f"exec {first} {join(words[1:])}"


def job_script(options: Options, words: Sequence[str], log: str, login: bool) -> str:
    opening = ["#!/bin/bash", f"exec >>{quote(log)} 2>&1", f"cd {quote(os.getcwd())} || exit"]
    return "\n".join([*opening, *prelude(options, login), exec_line(words, options.get("python", "")), ""])


def call(
    words: Sequence[str], env: Mapping[str, str], text: str = "", timeout: float = TIMEOUT
) -> subprocess.CompletedProcess[str]:
    """Raises RunError if the program gave no answer at all."""
    env = without_stand_ins(env)
    try:
        return subprocess.run(
            words, input=text, env=env, capture_output=True, text=True, errors="surrogateescape", timeout=timeout
        )
    except OSError as error:
        raise RunError(f"cannot run {words[0]}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise RunError(f"{words[0]} did not answer within {timeout:g} s") from None


def complaint(done: subprocess.CompletedProcess[str]) -> str:
    text = done.stderr.strip() or done.stdout.strip() or f"{done.args[0]} exited with status {done.returncode}"
    return os.fsencode(text).decode(errors="replace")


def answer(words: Sequence[str], env: Mapping[str, str]) -> str:
    done = call(words, env)
    if done.returncode:
        raise RunError(complaint(done))
    return done.stdout


def hand_in(words: Sequence[str], env: Mapping[str, str], script: str, unreachable: str) -> str:
    """Submit a script, and give the last line printed. A message that matches `unreachable` is no refusal."""
    done = call(words, env, script)
    if done.returncode or not done.stdout.strip():
        raise (RunError if re.search(unreachable, done.stderr) else InputError)(complaint(done))
    return done.stdout.strip().splitlines()[-1]
