"""A virtual environment that is quick to pack, since it has only links to a few of the tests' own packages."""

import os
import sys
import sysconfig
import venv
from importlib.metadata import distribution
from pathlib import Path

import covey

_OF_COVEY = ("cloudpickle", "msgspec", "patchelf", "PyYAML", "pyzmq", "tblib", "xxhash")


def make_environment(folder, *packages):
    """Make `folder/venv`, with these packages and an editable install of `folder/project`. Return its Python."""
    prefix = folder / "venv"
    venv.create(prefix, symlinks=True)
    library = Path(sysconfig.get_path("purelib", vars={"base": prefix}))
    for package in map(distribution, (*_OF_COVEY, *packages)):
        for name in {str(file) if file.parts[0] == ".." else file.parts[0] for file in package.files}:
            link = Path(os.path.normpath(library / name))
            if name != "__pycache__" and not link.exists():
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(os.path.normpath(package.locate_file(name)))
    (library / "covey-0.dist-info").mkdir()
    (library / "covey-0.dist-info/METADATA").write_text(distribution("covey").read_text("METADATA"))
    (library / "_covey.pth").write_text(f"{Path(covey.__file__).parents[1]}\n")

    project = folder / "project"
    (project / "lab").mkdir(parents=True)
    (project / "lab/__init__.py").write_text("")
    (project / "lab/constant.txt").write_text("42")
    (project / "results").mkdir()
    (project / "results/large.dat").write_text("not code")
    (library / "_lab.pth").write_text(f"{project}\n")
    (folder / "apart").mkdir()  # This one is installed as setuptools does it, with an import hook.
    (folder / "apart/hooked.py").write_text("")
    (library / "__editable__.hooked.pth").write_text("import __editable___hooked_finder\n")
    (library / "__editable___hooked_finder.py").write_text(f"MAPPING = {{'hooked': '{folder}/apart/hooked'}}\n")
    tool = prefix / "bin/lab-tool"
    tool.write_text(f"#!{prefix}/bin/python\nimport lab, sys\nprint(sys.prefix, lab.__file__)\n")
    tool.chmod(0o755)
    return prefix / "bin" / os.path.basename(sys.executable)
