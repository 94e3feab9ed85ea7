"""PBS and PALS, on the formats that their manuals give. tests/cluster/test_pbs.py starts a tree through mocks."""

import os
import time
from pathlib import Path

import pytest

from covey.model.errors import InputError
from covey.model.pilots import BatchJobStatus, Host
from covey.sites import batch_jobs
from covey.sites.allocations import find_allocation, launch

GIB = 1 << 30
RUNNING = """\
Job Id: 12.server.lab
    Job_Name = x
    job_state = R
    exec_host = a/0*2+b/0*8+a/1*2
    exec_vnode = (a:ncpus=2:mem=1048576kb:ngpus=0)+(b[0]:ncpus=4:ngpus=1+b[1]:nc
\tpus=4:ngpus=1:mem=3gb)+(a:ncpus=2:mem=1024mb)
    Resource_List.place = free
    Resource_List.walltime = 100:00:30
    stime = Mon Jan  7 09:00:00 2030

"""


def allocation_in(program, record, status=0):
    program("qstat", record, status=status)
    Path("nodes").write_text("a.lab\na.lab\nb.lab\na.lab\n")
    return find_allocation({**os.environ, "PBS_JOBID": "12.server", "PBS_NODEFILE": "nodes"})


def test_chunks_add_up_by_host_across_folded_lines(program):
    allocation = allocation_in(program, RUNNING)
    assert allocation.hosts == (Host("a.lab", 4, None, 2 * GIB), Host("b.lab", 8, 2, 3 * GIB))
    assert allocation.ends == time.mktime((2030, 1, 7, 9, 0, 0, 0, 0, -1)) + 360030
    assert allocation_in(program, RUNNING.replace("Mon Jan  7", "1000 (Thu Jan 01")).ends == 361030


def test_exclusive_hosts_are_used_whole_and_the_node_file_serves_without_a_server(program):
    assert allocation_in(program, RUNNING.replace("free", "scatter:excl")).hosts == (Host("a.lab"), Host("b.lab"))
    blind = allocation_in(program, "", status=2)
    assert (blind.hosts, blind.ends) == ((Host("a.lab", 3), Host("b.lab", 1)), None)


def test_pbsdsh_is_given_one_line_of_the_node_file_for_each_host(program):
    [(words, _)] = launch(allocation_in(program, RUNNING), ["a.lab", "b.lab"], ["agent"])
    assert 'pbsdsh -n "$n" --' in words[2] and words[-2:] == ["0", "2"]


def test_every_key_reaches_qsub(program):
    qsub = program("qsub", "12.server\n")
    spec = "pbs:nodes=2,cores=8,gpus=4,memory=1G,select=system=x,queue=q,account=a b,walltime=25h,extra=-l fs=home:work"
    assert batch_jobs.submit(spec, "name", ["true"], "log", after="11.server") == "12.server"
    assert {
        ("-N", "name"),
        ("-l", "select=2:mpiprocs=8:ncpus=8:ngpus=4:mem=1024mb:system=x"),
        ("-l", "place=scatter"),
        ("-l", "walltime=25:00:00"),
        ("-l", "fs=home:work"),
        ("-q", "q"),
        ("-A", "a b"),
        ("-W", "depend=afterany:11.server"),
    } <= set(zip(qsub.words, qsub.words[1:], strict=False))
    batch_jobs.submit("pbs:nodes=2", "name", ["true"], "log")
    assert qsub.words[-1] == "place=scatter:exclhost"  # `excl` would leave a host's other vnodes to other jobs.
    program("qsub", err="qsub: Unknown queue\n", status=170)
    with pytest.raises(InputError, match="qsub: Unknown queue"):
        batch_jobs.submit(spec, "name", ["true"], "log")


def test_states_and_exit_statuses_are_read_and_an_unknown_job_is_no_success(program):
    fields = ["Q\n    comment = Not Running: Insuffic\n\tient ncpus", "E"]
    fields += [f"F\n    Exit_status = {status}" for status in (0, 7, 271, -29)]
    out = "".join(f"Job Id: {id}.server.lab\n    job_state = {text}\n\n" for id, text in enumerate(fields, 1))
    program("qstat", out, "qstat: Unknown Job Id 7.server\n", 153)
    assert list(batch_jobs.poll({f"{id}.server": "pbs" for id in range(1, 8)}).values()) == [
        BatchJobStatus("queued", "Not Running: Insufficient ncpus"),
        BatchJobStatus("running", is_ending=True),
        *(BatchJobStatus("ended", "", code) for code in (0, 7, -15, None)),
        BatchJobStatus("ended", "PBS no longer knows it"),
    ]


@pytest.mark.parametrize(
    "said", ["cannot connect to server (errno=111)", "PBS is not configured to maintain job history"]
)
def test_a_failed_query_tells_nothing(program, said):
    qstat = program("qstat", err=f"qstat: {said}\n", status=1)
    assert batch_jobs.poll({"1.server": "pbs"}) == {}
    second_call = ["-f", "1.server"] if "history" in said else []
    assert qstat.words == ["-x", "-f", "1.server", *second_call]


def test_a_job_is_found_by_name_and_one_that_has_finished_needs_no_cancelling(program):
    qselect = program("qselect", "12.server\n")
    assert batch_jobs.find("pbs", "name") == "12.server" and qselect.words[:2] == ["-N", "name"]
    qdel = program("qdel", err="qdel: Job has finished 12.server\n", status=35)
    batch_jobs.cancel("pbs", "12.server")
    assert qdel.words == ["12.server"]
