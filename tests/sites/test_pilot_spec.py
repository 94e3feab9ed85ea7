import re
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import covey

from covey import Pilot
from covey.model.errors import InputError
from covey.model.protocol_version import PROTOCOL
from covey.runtime.node_config import remote_command
from covey.sites.launcher_plans import plan_launchers
from covey.sites.pilot_spec import pilot_template_of, read_spec

SITES = """\
[sites.gpu]
kind = "slurm"
gpus = 4
walltime = 01:30:00
setup = '''
module load cuda
export A=1,B=2
'''
component = [{nodes = 2, cores = 8}]

[sites.lab]
kind = "ssh"
hostfile = "hosts"
"""


@pytest.fixture(autouse=True)
def own_config(workdir, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(workdir / "config"))
    Path("config/covey").mkdir(parents=True)


def test_text_and_keywords_give_the_same_pilot():
    text = "slurm: walltime=1:30:00, nodes=4, gres=gpu:a100:2,nvme:1, setup='export A=1,B=2', setup=true,"
    pilot = Pilot("slurm", nodes=4, walltime=5400, gres=["gpu:a100:2", "nvme:1"], setup=["export A=1,B=2", "true"])
    assert read_spec(text) == read_spec(str(pilot))
    assert read_spec(text).options["gres"] == "gpu:a100:2,nvme:1"


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.text("a=,'\" :$", min_size=1).map(str.strip).filter(bool))
def test_any_value_survives_the_text_form(value):
    pilot = Pilot("slurm", account=value, component={"constraint": value})
    assert read_spec(str(pilot)).options == {"account": value, "component": [{"constraint": value}]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("slrum:nodes=2", 'unknown site or kind of pilot "slrum"; did you mean "slurm"?'),
        ("slurm:partiton=a", 'pilot slurm: unknown key "partiton"; did you mean "partition"?'),
        ("slurm:nodes=0", "nodes: "),
        ("slurm:walltime=soon", "walltime: "),
        ("slurm:nodes", "expected key=value"),
        ("slurm:nodes=1,nodes=2", 'got "nodes" again'),
        ("slurm:account='a\n#SBATCH -N9'", "expected one line of text"),
        ("slurm:extra=--comment='a", "no closing quotation"),
        ("slurm:min=3,max=2", "min=3 is above max=2"),
        ("slurm:cores=2,reserve=2", "leaves none of its 2 cores"),
        ("slurm:job=7,nodes=2", "nodes cannot be asked of job 7"),
        ("slurm:mpi=aprun", 'expected "mpiexec", "flux", "srun"'),
        ("ssh", "name its hosts"),
        ("ssh:hosts=-v", "expected a host"),
        ("ssh:hosts=n[1-999999999]", "more than the limit"),
    ],
)
def test_a_bad_spec_is_refused_with_its_cause(text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read_spec(text)


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("slurm:nodes=4", (4, None, None)),
        ("slurm:cores=8", (1, 8, 0)),
        ("slurm:cores=8,gres=gpu:a100:2,nvme:1", (1, 8, 2)),
        ("slurm:cores=8,extra=--gpus=1 -N3", (None, 8, None)),
        ("slurm:cores=1,component='nodes=2,cores=4,gpus=1'", (3, 4, 1)),
        ("ssh:hosts=a:2,b:8", (2, 8, None)),
    ],
)
def test_an_offer_claims_to_know_only_what_the_spec_settles(text, shape):
    offer = pilot_template_of(text)
    assert (offer.nodes, offer.cores, offer.gpus) == shape


def test_a_missing_sbatch_is_named_before_a_run_is_made(monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    assert "sbatch is not on the PATH" in covey("run", "--pilot", "slurm", "--", "/bin/true", status=2).stderr
    assert not Path(".covey").exists()


def test_a_pilot_that_speaks_another_protocol_names_both_and_reads_nothing():
    *words, _, source = remote_command("covey.runtime.pilots.main", "absent")
    done = subprocess.run([*words, "0", source], capture_output=True, text=True)
    assert done.returncode and re.fullmatch(rf"covey: the run speaks protocol 0, .* protocol {PROTOCOL}\n", done.stderr)


@pytest.mark.parametrize("saved", [SITES.encode(), SITES.replace("\n", "\r\n").encode("utf-8-sig")])
def test_a_named_site_gives_a_spec_that_no_longer_needs_its_file(saved):
    Path("covey.toml").write_bytes(saved)
    text = str(Pilot("gpu", gpus=2, account="chem"))
    Path("covey.toml").unlink()
    assert read_spec(text).options == {
        "gpus": 2,
        "account": "chem",
        "component": [{"nodes": 2, "cores": 8}],
        "site": "gpu",
        "walltime": 5400,
        "setup": ["module load cuda", "export A=1,B=2"],
    }


def test_the_working_directorys_sites_hide_the_users_whose_files_lie_beside_them():
    Path("config/covey/covey.toml").write_text(SITES)
    Path("config/covey/hosts").write_text("a\nb\n")
    Path("covey.toml").write_text('[sites.gpu]\nkind = "pbs"\n')
    assert (str(Pilot("gpu")), str(Pilot("lab"))) == ("pbs:site=gpu", 'ssh:hosts="a,b",site=lab')


def test_a_site_may_give_its_nodes_another_name_than_its_own():
    Path("covey.toml").write_text('[sites.laptop]\nkind = "local"\nsite = "home"\n')
    assert read_spec("laptop").site == "home"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("gpus =", "gpu =", 'covey.toml:3: site gpu: unknown key "gpu"; did you mean "gpus"?'),
        ("= 4", "= true", "covey.toml:3: site gpu: gpus: "),
        ('"slurm"', '"lsf"', 'covey.toml:2: site gpu: unknown kind "lsf"'),
        ('"slurm"', "slurm", "covey.toml:2: not TOML"),
        ("[sites.gpu]", "[gpu]", "covey.toml:1: expected a table [sites.NAME]"),
    ],
)
def test_a_bad_site_is_refused_with_its_line(old, new, message):
    Path("covey.toml").write_text(SITES.replace(old, new))
    with pytest.raises(InputError, match=re.escape(message)):
        Pilot("gpu")


def test_the_runs_own_launcher_comes_before_the_nodes_of_local_pilots():
    plans = plan_launchers(3, ["slurm", "local:nodes=2,cores=5,gpus=1,memory=1G,site=a"])
    sizes = [(plan.name, plan.hardware.capacity.cores, plan.hardware.capacity.site) for plan in plans]
    assert sizes == [("n1", 3, "local"), ("n2", 5, "a"), ("n3", 5, "a")]
