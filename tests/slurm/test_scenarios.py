"""covey on one machine gives what Slurm gave. tests/cluster/test_sbatch.py plays the same scenarios under Slurm."""

import os
import shlex
import subprocess
import sysconfig

import pytest
import scenarios
from support import COVEY


@pytest.mark.timeout(400)
def test_every_scenario_gives_what_slurm_gives(workdir, monkeypatch):
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    line = shlex.join(scenarios.command("played"))
    subprocess.run([*COVEY, "sbatch", "--pilot", "local:nodes=4,cores=4,gpus=2,memory=4G", "--shell", line])
    assert scenarios.differences("played") == ""
