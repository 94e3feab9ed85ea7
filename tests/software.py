"""Makes software for tasks to run in: virtual environments, modules, and images, all from what this machine has."""

import atexit
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from functools import cache
from importlib.metadata import files
from pathlib import Path

import pytest

SITE_PACKAGES = "lib/python{}.{}/site-packages".format(*sys.version_info)
_APPTAINER = shutil.which("apptainer", path=f"{os.environ['PATH']}:/opt/covey-apptainer/bin")  # See `testbed install`.
_PROGRAMS = ("sh", "bash", "cat", "env", "ldd", "sleep", "taskset", "uname")


def require(program):
    return shutil.which(program) or pytest.skip(f"needs {program}")


def apptainer_setup():
    """Return `setup` lines for Apptainer. It works in a user namespace, as for any user, even for root."""
    if not _APPTAINER:
        pytest.skip("needs apptainer")
    return [f"export PATH=$PATH:{os.path.dirname(_APPTAINER)}", "export APPTAINER_USERNS=1"]


def _link_or_copy(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    if not target.exists():
        try:
            os.link(os.path.realpath(source), target)
        except OSError:
            shutil.copy2(source, target)


def install(prefix, version):
    """Give an environment this version of the package `flavour`, in place of any other."""
    packages = Path(prefix, SITE_PACKAGES)
    for old in packages.glob("flavour-*"):
        old.rmdir()
    (packages / f"flavour-{version}.dist-info").mkdir(parents=True)
    (packages / "flavour.py").write_text(f"VERSION = {version!r}\n")
    shutil.rmtree(packages / "__pycache__", ignore_errors=True)


def _install_mpi(prefix):
    """Give an environment the mpi4py and the MPICH of this one."""
    for file in (*files("mpi4py"), *files("mpich")):
        path = os.path.relpath(file.locate(), sys.prefix)
        if not path.startswith(("include", "share")) and file.locate().exists():
            _link_or_copy(file.locate(), prefix / path)


def make_venv(path, version):
    venv.create(path, symlinks=True)
    install(path, version)
    return Path(path).absolute()


def make_module(folder, name, variable, value):
    """Write a file for Environment Modules, and return the `setup` line that makes it known."""
    if not os.path.exists("/etc/profile.d/modules.sh"):
        pytest.skip("needs environment-modules")
    Path(folder).mkdir(exist_ok=True)
    Path(folder, name).write_text(f"#%Module\nsetenv {variable} {value}\n")
    return f"module use {Path(folder).absolute()}"


@cache
def _folder():
    folder = tempfile.mkdtemp(prefix="covey-test-software-")
    atexit.register(shutil.rmtree, folder)
    return Path(folder)


@cache
def environment_with_mpi():
    """Return a virtual environment that has `flavour` 1 and MPI. conda takes it for one of its own."""
    prefix = make_venv(_folder() / "environment", "1")
    _install_mpi(prefix)
    (prefix / "conda-meta").mkdir()
    (prefix / "conda-meta/history").touch()
    return prefix


@cache
def sandbox():
    """Return an image, as a folder. It has a shell, this Python, `flavour` 3 and MPI, and nothing of covey's."""
    root = _folder() / "sandbox"
    prefix = root / "usr/local"
    standard = Path(sysconfig.get_path("stdlib"))
    for folder, below, names in os.walk(standard):
        below[:] = [name for name in below if not re.match(r"test|site-packages|idlelib|ensurepip|config-", name)]
        for path in (Path(folder, name) for name in names if ".opt-" not in name):
            _link_or_copy(path, prefix / Path(SITE_PACKAGES).parent / path.relative_to(standard))
    _link_or_copy(sys.executable, prefix / "bin/python3")
    (prefix / SITE_PACKAGES).with_name("dist-packages").symlink_to("site-packages")  # Debian's Python looks there.
    install(prefix, "3")
    _install_mpi(prefix)
    for name in _PROGRAMS:
        _link_or_copy(shutil.which(name, path=os.defpath), root / "bin" / name)
    users = [*root.glob("bin/*"), *prefix.glob("bin/*"), *prefix.glob("lib/**/*.so*")]
    listing = subprocess.run(["ldd", *users], capture_output=True, text=True).stdout
    libraries = {path for path in re.findall(r"(/\S+) \(0x", listing) if not path.startswith(str(root))}
    system_folder = Path(next(path for path in libraries if "/libc.so" in path)).parent
    for path in (*libraries, *(system_folder / name for name in ("libstdc++.so.6", "libgcc_s.so.1", "librt.so.1"))):
        _link_or_copy(path, root / str(path).lstrip("/"))
        _link_or_copy(path, root / system_folder.relative_to("/") / Path(path).name)
    for name in ("dev", "etc", "proc", "root", "sys", "tmp", "var/tmp", ".singularity.d/env"):
        (root / name).mkdir(parents=True, exist_ok=True)
    for name in ("etc/passwd", "etc/group", ".singularity.d/env/99-base.sh"):
        (root / name).touch()
    (root / ".singularity.d/env/90-environment.sh").write_text("export PLACE=image\n")
    return root


@cache
def image():
    """Return the `sandbox` as a SIF file."""
    apptainer_setup()
    path = _folder() / "image.sif"
    env = os.environ | {"PATH": f"{os.environ['PATH']}:{os.path.dirname(_APPTAINER)}"}
    uncompressed = "--mksquashfs-args=-noI -noD -noF -no-duplicates"
    subprocess.run([_APPTAINER, "--silent", "build", uncompressed, path, sandbox()], env=env, check=True)
    return path
