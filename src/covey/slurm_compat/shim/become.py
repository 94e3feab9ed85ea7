"""Replaces a shim with another program, which gets its arguments and its environment."""

import os
import sys

from covey.slurm_compat.shim.client import original_environment


def main(_channel: object, program: str) -> int:
    os.execve(program, [program, *sys.argv[1:]], original_environment())
