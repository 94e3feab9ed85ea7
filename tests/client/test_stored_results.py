"""Results are read from the journals, after their program has gone."""

import concurrent.futures as cf
from pathlib import Path

import pytest
from support import covey as cli
from support import hold, holders, wait_for

import covey


def test_every_kind_of_outcome_is_read_back_before_and_after_a_resume(workdir):
    with covey.Ensemble(1, dir="run") as ens:
        cf.wait([ens.submit(bytes, 1 << 20), ens.submit(int, "x"), ens.command("seq 9999"), ens.command("exit 3")])
        held = ens.submit(hold, "go")
        wait_for(lambda: holders("go"))
        ens.cancel(ens.submit(int))
        assert list(covey.results("run")) == [1, 2, 3, 4, 6] and held.id not in covey.results("run")
        cli("stop", "--dir", "run")
    Path("go").touch()
    cli("resume", "--dir", "run", status=1)

    found = covey.results("run")
    assert len(found) == len(cf.wait(list(found.values()), timeout=0).done) == 6
    assert found[1].result() == bytes(1 << 20) and isinstance(found[2].exception(), ValueError)
    assert found[3].result().stdout.endswith("\n9999\n") and found[4].exception().returncode == 3
    assert found[5].result() == holders("go")[1] and found[6].cancelled()
    with pytest.raises(KeyError):
        found[7]


def test_the_results_of_the_command_line_are_its_outputs(workdir):
    cli("run", "--array", "1-3", "--", "echo", "{i}")
    assert [future.result().stdout for future in covey.results().values()] == ["1\n", "2\n", "3\n"]
