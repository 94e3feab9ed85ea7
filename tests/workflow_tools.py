"""Runs the examples of docs/guides/workflow-tools.md, with no route to any outside address.

Dask and Toil can look for their own address by way of one, so everything here runs in the test bed or `isolated`.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

GUIDE = Path(__file__).parents[1] / "docs/guides/workflow-tools.md"
RESULTS = {"Snakemake": "25", "CWL, through Toil": "42", "submitit": "[1024, 9]", "dask-jobqueue": "4950"}

# This sets the flag IFF_UP of the interface, with SIOCSIFFLAGS.
_LOOPBACK_UP = """import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))
os.execvp(sys.argv[1], sys.argv[1:])"""


def save_example(title, folder):
    """Write the files of one section into a new folder, and its commands into `example.sh` there."""
    section = GUIDE.read_text().partition(f"\n## {title}\n")[2].partition("\n## ")[0]
    folder.mkdir()
    for name, text in re.findall(r'```(?:\w+ title="(.+?)"|sh not-run)\n(.*?)```', section, re.DOTALL):
        (folder / (name or "example.sh")).write_text(text)


def environment(home, path):
    """Return an environment that has the tools before this PATH, and keeps their settings in `home`."""
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    return env | {"HOME": str(home), "PATH": f"{sys.prefix}/bin:{sys.prefix}/tools/bin:{path}"}


def isolated(argv, folder):
    """Run a program as on a machine that has only loopback and no Slurm, and return its output. It must succeed."""
    programs = folder / "programs"
    programs.mkdir()
    of_slurm = re.compile(r"s(acct.*|alloc|batch|cancel|control|info|queue|run|share|stat)")
    for program in Path("/usr/bin").iterdir():
        if not of_slurm.fullmatch(program.name):
            (programs / program.name).symlink_to(program)
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else []), sys.executable, "-c", _LOOPBACK_UP]
    done = subprocess.run(
        [*unshare, *argv], cwd=folder, env=environment(folder, programs), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
