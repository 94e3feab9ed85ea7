"""This script wrote release-0.1.0.tar.gz. It is kept to show how, and as a model for later releases' archives.

Never change the archive. It was made with commit 6e9ca5c installed for Python 3.11, in namespaces that hide the
machine's name, addresses and processes:

    unshare --net --uts --pid --fork --mount-proc sh -c \
        'ip link set lo up && hostname localhost && RELEASE/.venv/bin/python tests/stored/make_release.py'
"""

import base64
import json
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

from archive import ARCHIVE, PLACEHOLDER, PYTHON
from rich_runs import MAKERS

import covey

HOME = Path(PLACEHOLDER)
LONG_AGO = 1_000_000_000


def install():
    """Lay out this Python and this covey under the placeholder, so that they know themselves by no other path."""
    (HOME / PYTHON).parent.mkdir(parents=True)
    shutil.copy(sys.executable, HOME / PYTHON)
    standard = Path(sysconfig.get_path("stdlib"))
    packages = HOME / "python/lib" / standard.name / "site-packages"
    packages.mkdir(parents=True)
    for entry in standard.iterdir():
        if entry.name != packages.name:
            (packages.parent / entry.name).symlink_to(entry)
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if entry.suffix != ".pth" and entry.name != "covey":
            (packages / entry.name).symlink_to(entry)
    shutil.copytree(Path(covey.__file__).parent, packages / "covey")
    shutil.copy(Path(__file__).with_name("rich_runs.py"), HOME)


def check_neutral(path):
    data = path.read_bytes()
    if path.name == "run.json":
        setup = json.loads(data)
        for policy in filter(None, [setup["routing"], setup["order"]]):
            data += b"".join(map(base64.b64decode, [policy["code"], policy["history"], *policy["path"]]))
    for folder in (sys.prefix, sys.base_prefix, Path(covey.__file__).parent, Path(__file__).parent, Path.home()):
        assert str(folder).encode() not in data, f"{path} names {folder}"


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=LONG_AGO, deep=False)


def main():
    install()
    for name in MAKERS:
        subprocess.run([HOME / PYTHON, "rich_runs.py", name], cwd=HOME, env={"HOME": PLACEHOLDER}, check=True)
        for path in (HOME / name).rglob("*"):
            if path.is_file():
                check_neutral(path)
    with tarfile.open(ARCHIVE, "x:gz") as archive:
        for name in MAKERS:
            archive.add(HOME / name, name, filter=anonymous)


if __name__ == "__main__":
    HOME.mkdir()
    try:
        main()
    finally:
        shutil.rmtree(HOME)
