"""covey's own processes load msgspec without `typing_extensions`, which must not change anything for a task."""

import subprocess
from pathlib import Path

from covey.system.launch_spec import python_command


def test_a_new_process_can_still_use_typing_extensions_with_msgspec(workdir, monkeypatch):
    Path("program.py").write_text("""
import sys

def main():
    assert "msgspec" in sys.modules and "typing_extensions" not in sys.modules
    import msgspec
    from typing_extensions import NotRequired, TypedDict

    class Point(TypedDict):
        x: int
        y: NotRequired[int]

    print(msgspec.json.decode('{"x": 1}', type=Point))
""")
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))
    assert subprocess.check_output(python_command("program"), text=True) == "{'x': 1}\n"
