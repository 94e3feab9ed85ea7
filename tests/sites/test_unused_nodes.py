"""A run that would use much less than its job has says so."""

import os
import subprocess

from support import covey, write_script

from covey.model.pilots import Allocation, Host
from covey.sites.allocations import warning_about


def test_a_job_of_another_batch_system_is_named_unless_the_user_has_chosen_the_workers(workdir, monkeypatch):
    monkeypatch.setenv("LSB_JOBID", "7")
    warning = "this LSF job, and uses only this one; to use the others by SSH, set COVEY_HOSTFILE"
    assert covey("run", "--", "true").stderr.count(warning) == 1
    script = write_script("import covey\nwith covey.Ensemble() as ens: ens.submit(int).result()")
    assert warning in subprocess.run(script, capture_output=True, text=True, check=True).stderr
    assert warning not in covey("run", "-j1", "--", "true").stderr


def test_one_core_of_each_large_node_is_unlikely_to_be_meant(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(208))
    assert "place=scatter:exclhost" in warning_about(Allocation("pbs", (Host("a", 1), Host("b", 1))), {})
    assert not warning_about(Allocation("pbs", (Host("a", 8), Host("b", 8))), {})
