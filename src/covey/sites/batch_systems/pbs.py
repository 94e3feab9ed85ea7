"""PBS Professional and OpenPBS: jobs, the allocation that a process is in, and processes on its hosts."""

import math
import os
import pwd
import re
import shlex
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from covey.model.errors import RunError
from covey.model.pilots import Allocation, BatchJobStatus, Host, Options
from covey.sites.batch_support.client_programs import (
    ALLOCATION_TIMEOUT,
    extra_arguments,
    failure_message,
    output_of,
    run_client,
    submit_script,
)
from covey.sites.batch_support.job_scripts import job_script
from covey.sites.batch_support.protocol import BatchSystem, JobRequest, NodeGroup
from covey.sites.batch_support.ssh_launch import Launch
from covey.sites.job_environment import outside_job
from covey.sites.spec_parsing.host_lists import read_hostfile, read_small_file
from covey.sites.spec_parsing.keys import SIZE_KEYS, parse_extra, text_keys

if TYPE_CHECKING:
    from covey.sites.batch_support.mpi_support import MpiSupport

_Record = Mapping[str, str]  # one job's attributes, as `qstat -f` prints them

_NO_SUCH_JOB = r"Unknown Job Id|Job has finished"
_RUNNING_STATES = ("R", "E", "S", "U", "B")
_ENDED_STATES = ("F", "X")
_SIGNAL_BASE = 256  # An exit status above this is the number of a signal, plus this.
_MULTIPLIERS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}

# Neither pbsdsh nor PALS passes input to every host, and pbsdsh passes no environment and brings back no output.
# So these go through a private folder on the shared file system, which is $0. The input is read to its end first.
_ON_THIS_HOST = """\
mkdir -m 700 "$0" || exit
trap 'cat "$0"/*.out >&2 2>/dev/null; rm -rf "$0"' EXIT
trap 'exit 143' HUP INT TERM
cat >"$0/input"
(unset HOSTNAME PBS_NODENUM PBS_TASKNUM PBS_VNODENUM NCPUS CUDA_VISIBLE_DEVICES; export -p) >"$0/environment"
{launch}
wait"""
_ON_EACH_HOST = '. "$0/environment"; cd "$1"; shift; exec "$@" <"$0/input" >>"$0/$(uname -n).out" 2>&1'


class Pbs(BatchSystem):
    """PBS, through qsub, qstat, qselect and qdel, with pbsdsh or Cray's PALS to reach the hosts.

    An allocation has these facts: `job`; `folder`, which all hosts can write to; `lines`, the length of the node file;
    and `positions`, the number of each host's first line in that.
    """

    keys = SIZE_KEYS | text_keys("queue", "account", "select", "dependency") | {"extra": parse_extra}
    job_id_variable = "PBS_JOBID"
    fans_out = False
    job_variables = ("PBS_(JOB|NODE|O_|ARRAY|QUEUE|ENVIRONMENT|TASKNUM|MOMPORT|VNODENUM)", "NCPUS$")
    mpiexec_variables = ("PBS_NODEFILE", "PBS_ENVIRONMENT")

    def node_groups(self, options: Options) -> list[NodeGroup]:
        [group] = super().node_groups(options)
        # A whole node comes with whatever it has. A part of one has only what was asked for.
        if "cores" in options and options.keys().isdisjoint({"gpus", "extra", "select"}):
            return [group._replace(gpus=0)]
        return [group]

    def required_program(self, options: Options) -> str:
        return "qsub"

    def submit(self, job: JobRequest) -> str:
        options = job.options
        command = ["qsub", "-N", job.name, "-V", "-r", "n", "-j", "oe", "-o", os.devnull, "-S", "/bin/bash"]
        command += ["-W", "tolerate_node_failures=all", "-l", f"select={_select(options)}"]
        command += ["-l", "place=scatter" if "cores" in options else "place=scatter:exclhost"]
        if "walltime" in options:
            command += ["-l", f"walltime={_show_walltime(options['walltime'])}"]
        if "queue" in options:
            command += ["-q", options["queue"]]
        if "account" in options:
            command += ["-A", options["account"]]
        dependency = f"afterany:{job.after}" if job.after else options.get("dependency")
        if dependency:
            command += ["-W", f"depend={dependency}"]
        command += extra_arguments(options)
        script = job_script(options, job.argv, job.log, login=True)
        return submit_script(command, outside_job(os.environ), script, unreachable="cannot connect to server")

    def status(self, ids: Sequence[str]) -> dict[str, BatchJobStatus]:
        done = run_client(["qstat", "-x", "-f", *ids], os.environ)
        if "not configured to maintain job history" in done.stderr:
            done = run_client(["qstat", "-f", *ids], os.environ)
        records = _parse_records(done.stdout)
        forgotten: set[str] = set()
        for line in done.stderr.splitlines():
            if re.search(_NO_SUCH_JOB, line):
                forgotten.update(map(_job_number, line.split()))
        statuses = {}
        for id in ids:
            if record := records.get(_job_number(id)):
                statuses[id] = _status_of(record)
            elif _job_number(id) in forgotten:
                statuses[id] = BatchJobStatus("ended", "PBS no longer knows it")
        return statuses

    def cancel(self, id: str) -> None:
        done = run_client(["qdel", id], os.environ)
        if done.returncode and not re.search(_NO_SUCH_JOB, done.stderr):
            raise RunError(failure_message(done))

    def find(self, options: Options, name: str) -> str | None:
        user = pwd.getpwuid(os.getuid()).pw_name
        ids = output_of(["qselect", "-N", name, "-u", user], os.environ).split()  # It lists no finished job.
        return ids[0] if ids else None

    def variables_for_hosts(self, allocation: Allocation, hosts: list[str], env: Mapping[str, str]) -> dict[str, str]:
        from covey.sites.batch_support.mpi_support import spill

        cores_on = {host.name: host.cores or 1 for host in allocation.hosts}
        return {"PBS_NODEFILE": spill([host for host in hosts for _ in range(cores_on[host])], dict(env))}

    def read_allocation(self, env: Mapping[str, str], options: Options) -> Allocation | None:
        id = env["PBS_JOBID"]
        node_file = env.get("PBS_NODEFILE", "")
        if not os.path.exists(node_file):  # Only the job's first host has it, and only while the job runs.
            return None
        record: _Record = {}
        with suppress(RunError):  # Some sites give compute nodes no way to the server.
            done = run_client(["qstat", "-f", id], env, timeout=ALLOCATION_TIMEOUT)
            record = _parse_records(done.stdout).get(_job_number(id), {})
        hosts = _with_grants(read_hostfile(node_file), record)
        lines = read_small_file(node_file).split()
        first_line: dict[str, int] = {}
        for number, name in enumerate(lines):
            first_line.setdefault(name, number)
        facts = {
            "job": id,
            "folder": env.get("PBS_O_WORKDIR") or os.getcwd(),
            "lines": str(len(lines)),
            "positions": ",".join(str(first_line.get(host.name, 0)) for host in hosts),
        }
        return Allocation(self.kind, tuple(hosts), _end_time(record), facts=tuple(facts.items()))

    def launch(self, allocation: Allocation, hosts: Sequence[str], argv: Sequence[str]) -> list[Launch]:
        from shutil import which

        from covey.sites.batch_support.mpi_support import is_pals

        facts = dict(allocation.facts)
        folder = os.path.join(facts["folder"], f".covey-{os.urandom(6).hex()}")
        on_each_host = shlex.join(["/bin/sh", "-c", _ON_EACH_HOST, folder, os.getcwd(), *argv])
        mpiexec = which("mpiexec")
        if mpiexec and is_pals(mpiexec):
            flags = f'-n {len(hosts)} --ppn 1 --hostfile "$0/hosts" --cpu-bind none --no-transfer --no-abort-on-failure'
            line = f'printf "%s\\n" "$@" >"$0/hosts"; {shlex.quote(mpiexec)} {flags} {on_each_host} &'
            arguments = list(hosts)
        elif len(hosts) == int(facts["lines"]):  # Without -n, pbsdsh starts a process for each line of the node file.
            line = f"pbsdsh -- {on_each_host} &"
            arguments = []
        else:
            names = [host.name for host in allocation.hosts]
            position_of = dict(zip(names, facts["positions"].split(","), strict=True))
            line = f'for n; do pbsdsh -n "$n" -- {on_each_host} & done'
            arguments = [position_of[host] for host in hosts]
        return [Launch(["/bin/sh", "-c", _ON_THIS_HOST.format(launch=line), folder, *arguments], dict(os.environ))]

    def mpi_support(self, allocation: Allocation) -> "MpiSupport":
        from covey.sites.batch_support.mpi_support import MpiSupport

        return MpiSupport(allocation, mpiexec_reads_job=True)


SYSTEM = Pbs


def _select(options: Options) -> str:
    """Return the value of `-l select`, which asks for one chunk for each node."""
    parts = [str(options.get("nodes", 1)), "mpiprocs=1"]
    if "cores" in options:
        parts.append(f"ncpus={options['cores']}")
    if "gpus" in options:
        parts.append(f"ngpus={options['gpus']}")
    if "memory" in options:
        parts.append(f"mem={math.ceil(options['memory'] / _MULTIPLIERS['m'])}mb")
    if "select" in options:
        parts.append(options["select"])
    return ":".join(parts)


def _show_walltime(walltime: float) -> str:
    minutes, seconds = divmod(math.ceil(walltime), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02}:{minutes:02}:{seconds:02}"


def _parse_records(text: str) -> dict[str, _Record]:
    """Read the output of `qstat -f`, by job number. Its JSON form is not used: that leaves some values unescaped."""
    unfolded = text.replace("\n\t", "")
    records: dict[str, _Record] = {}
    for record in re.split(r"(?m)^Job Id: *", unfolded)[1:]:
        id = record.split()[0]
        records[_job_number(id)] = dict(re.findall(r"(?m)^ +([\w.]+) = (.*)$", record))
    return records


def _job_number(id: str) -> str:
    """Return a job's id without the server's name, which is not always spelled the same."""
    return id.partition(".")[0]


def _status_of(record: _Record) -> BatchJobStatus:
    state = record.get("job_state", "Q")
    comment = record.get("comment", "")
    if state in _RUNNING_STATES:
        return BatchJobStatus("running")
    if state not in _ENDED_STATES:
        return BatchJobStatus("queued", comment)
    status = int(record.get("Exit_status", -1))
    if status < 0:  # This is PBS's own reason for ending the job, and no exit code.
        return BatchJobStatus("ended", comment)
    if status > _SIGNAL_BASE:
        return BatchJobStatus("ended", comment, -(status - _SIGNAL_BASE))
    return BatchJobStatus("ended", comment, status)


def _with_grants(hosts: list[Host], record: _Record) -> list[Host]:
    """Return the node file's hosts with the cores, GPUs and memory that the server says the job has on each."""
    if "excl" in record.get("Resource_List.place", ""):
        return [Host(host.name) for host in hosts]
    grants = _grants(record)
    sized = []
    for host in hosts:
        grant = grants.get(host.name.partition(".")[0])
        if grant is None:
            sized.append(host)
        else:
            sized.append(Host(host.name, grant["ncpus"] or None, grant["ngpus"] or None, grant["mem"] or None))
    return sized


def _grants(record: _Record) -> dict[str, Counter[str]]:
    """Add up resources by short host name. A chunk has an entry in exec_host, and its vnodes in exec_vnode."""
    entries = record.get("exec_host", "").split("+")
    chunks = re.findall(r"\((.*?)\)", record.get("exec_vnode", ""))
    grants: dict[str, Counter[str]] = {}
    for entry, chunk in zip(entries, chunks, strict=False):
        host = re.split("[./:]", entry)[0]
        grant = grants.setdefault(host, Counter())
        for resource, amount, unit in re.findall(r":(ncpus|ngpus|mem)=(\d+)([kmgt]?)", chunk.lower()):
            grant[resource] += int(amount) * _MULTIPLIERS[unit]
    return grants


def _end_time(record: _Record) -> float | None:
    try:
        hours, minutes, seconds = map(int, record["Resource_List.walltime"].split(":"))
        first_word = record["stime"].partition(" ")[0]  # Some sites print Unix seconds before the date.
        began = float(first_word) if first_word.isdecimal() else time.mktime(time.strptime(record["stime"]))
    except (KeyError, ValueError):
        return None
    return began + 3600 * hours + 60 * minutes + seconds
