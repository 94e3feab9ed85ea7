"""Starts a shim anew that has loaded the code of an earlier release, just before the server has replaced that."""

import os
import sys

from covey.slurm_compat.shim.client import original_environment


def main(_channel: object, shim: str) -> int:
    os.execve(shim, [shim, *sys.argv[1:]], original_environment())
