"""PBS Professional and OpenPBS: jobs, the allocation that a process is in, and processes on its hosts."""

import math
import os
import pwd
import re
import shlex
import shutil
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from covey.model.errors import RunError
from covey.model.pilots import Allocation, BatchJobStatus, Host, Options
from covey.sites.hosts import read_hostfile, read_small
from covey.sites.mpi_support import MpiSupport, is_pals
from covey.sites.scripts import Launch, answer, call, complaint, hand_in, job_script
from covey.sites.variables import outside_job

_GONE = r"Unknown Job Id|Job has finished"

# Neither launcher passes input to every host, and pbsdsh passes no environment and brings back no output.
# So these go through a private folder on the shared file system. The input is read to its end first.
_HERE = """\
mkdir -m 700 "$0" || exit
trap 'cat "$0"/*.out >&2 2>/dev/null; rm -rf "$0"' EXIT
trap 'exit 143' HUP INT TERM
cat >"$0/input"
(unset HOSTNAME PBS_NODENUM PBS_TASKNUM PBS_VNODENUM NCPUS CUDA_VISIBLE_DEVICES; export -p) >"$0/environment"
{launch}
wait"""
_THERE = '. "$0/environment"; cd "$1"; shift; exec "$@" <"$0/input" >>"$0/$(uname -n).out" 2>&1'


def submit(options: Options, name: str, words: Sequence[str], log: str, after: str | None) -> str:
    chunk = [str(options.get("nodes", 1)), "mpiprocs=1"]
    chunk += [f"{word}={options[key]}" for key, word in (("cores", "ncpus"), ("gpus", "ngpus")) if key in options]
    chunk += [f"mem={math.ceil(options['memory'] / 2**20)}mb"] if "memory" in options else []
    chunk += [options["select"]] if "select" in options else []
    command = ["qsub", "-N", name, "-V", "-r", "n", "-j", "oe", "-o", os.devnull, "-S", "/bin/bash"]
    command += ["-W", "tolerate_node_failures=all", "-l", f"select={':'.join(chunk)}"]
    command += ["-l", "place=scatter" if "cores" in options else "place=scatter:exclhost"]
    if "walltime" in options:
        minutes, seconds = divmod(math.ceil(options["walltime"]), 60)
        command += ["-l", f"walltime={minutes // 60:02}:{minutes % 60:02}:{seconds:02}"]
    for key, flag in (("queue", "-q"), ("account", "-A")):
        command += [flag, options[key]] if key in options else []
    if dependency := f"afterany:{after}" if after else options.get("dependency"):
        command += ["-W", f"depend={dependency}"]
    command += shlex.split(" ".join(options.get("extra", ())))
    script = job_script(options, words, log, login=True)
    return hand_in(command, outside_job(os.environ), script, "cannot connect to server")


def find(options: Options, name: str) -> str | None:
    """qselect lists no finished job."""
    found = answer(["qselect", "-N", name, "-u", pwd.getpwuid(os.getuid()).pw_name], os.environ).split()
    return found[0] if found else None


def read_records(text: str) -> dict[str, dict[str, str]]:
    """From `qstat -f`, by job number. Its JSON form is not used, since it does not escape every value."""
    records = {}
    for record in re.split(r"(?m)^Job Id: *", text.replace("\n\t", ""))[1:]:
        records[_number(record.split()[0])] = dict(re.findall(r"(?m)^ +([\w.]+) = (.*)$", record))
    return records


def _number(id: str) -> str:
    """The server's name, which follows, is not always spelled the same."""
    return id.partition(".")[0]


def poll(ids: Sequence[str]) -> dict[str, BatchJobStatus]:
    done = call(["qstat", "-x", "-f", *ids], os.environ)
    if "not configured to maintain job history" in done.stderr:
        done = call(["qstat", "-f", *ids], os.environ)
    records = read_records(done.stdout)
    gone = {_number(word) for line in done.stderr.splitlines() if re.search(_GONE, line) for word in line.split()}
    jobs = {}
    for id in ids:
        if record := records.get(_number(id)):
            jobs[id] = _job(record)
        elif _number(id) in gone:
            jobs[id] = BatchJobStatus("ended", "PBS no longer knows it")
    return jobs


def _job(record: Mapping[str, str]) -> BatchJobStatus:
    state, comment = record.get("job_state", "Q"), record.get("comment", "")
    if state not in ("F", "X"):
        return BatchJobStatus("running") if state in ("R", "E", "S", "U", "B") else BatchJobStatus("queued", comment)
    # A negative status is PBS's own reason for ending the job, and one above 256 is a signal.
    status = int(record.get("Exit_status", -1))
    return BatchJobStatus("ended", comment, None if status < 0 else 256 - status if status > 256 else status)


def cancel(id: str) -> None:
    done = call(["qdel", id], os.environ)
    if done.returncode and not re.search(_GONE, done.stderr):
        raise RunError(complaint(done))


def find_allocation(env: Mapping[str, str]) -> Allocation | None:
    id, path = env["PBS_JOBID"], env["PBS_NODEFILE"]
    if not os.path.exists(path):  # Only the job's first host has it, and only while the job runs.
        return None
    record: Mapping[str, str] = {}
    with suppress(RunError):  # Some sites give compute nodes no way to the server.
        record = read_records(call(["qstat", "-f", id], env, timeout=30).stdout).get(_number(id), {})
    hosts = read_hostfile(path)
    if "excl" in record.get("Resource_List.place", ""):
        hosts = [Host(host.name) for host in hosts]
    elif granted := _granted(record):
        hosts = [Host(host.name, *granted.get(host.name.partition(".")[0], (host.cores,))) for host in hosts]
    lines = read_small(path).split()
    first = {name: number for number, name in reversed(list(enumerate(lines)))}
    facts = {"job": id, "folder": env.get("PBS_O_WORKDIR") or os.getcwd(), "lines": str(len(lines))}
    facts["positions"] = ",".join(str(first.get(host.name, 0)) for host in hosts)
    return Allocation("pbs", tuple(hosts), _end(record), facts=tuple(facts.items()))


def _granted(record: Mapping[str, str]) -> dict[str, tuple[int | None, ...]]:
    """Cores, GPUs and memory by host. Each chunk has an entry in exec_host, and its vnodes in exec_vnode."""
    totals: dict[str, list[int]] = {}
    chunks = re.findall(r"\((.*?)\)", record.get("exec_vnode", ""))
    for entry, chunk in zip(record.get("exec_host", "").split("+"), chunks, strict=False):
        total = totals.setdefault(re.split("[./:]", entry)[0], [0, 0, 0])
        for key, amount, unit in re.findall(r":(ncpus|ngpus|mem)=(\d+)([kmgt]?)", chunk.lower()):
            total[("ncpus", "ngpus", "mem").index(key)] += int(amount) * 1024 ** " kmgt".index(unit or " ")
    return {name: tuple(amount or None for amount in total) for name, total in totals.items()}


def _end(record: Mapping[str, str]) -> float | None:
    try:
        hours, minutes, seconds = map(int, record["Resource_List.walltime"].split(":"))
        stamp = record["stime"].partition(" ")[0]  # Some sites print Unix seconds before the date.
        began = float(stamp) if stamp.isdecimal() else time.mktime(time.strptime(record["stime"]))
    except (KeyError, ValueError):
        return None
    return began + 3600 * hours + 60 * minutes + seconds


class PbsMpiSupport(MpiSupport):
    """Leaves it to mpiexec, which finds PBS by the job's variables."""

    mpiexec_reads_job = True


def launch(allocation: Allocation, names: Sequence[str], words: Sequence[str]) -> list[Launch]:
    facts = dict(allocation.facts)
    folder = os.path.join(facts["folder"], f".covey-{os.urandom(6).hex()}")
    there = shlex.join(["/bin/sh", "-c", _THERE, folder, os.getcwd(), *words])
    if (mpiexec := shutil.which("mpiexec")) and is_pals(mpiexec):
        options = f'-n {len(names)} --ppn 1 --hostfile "$0/hosts" --cpu-bind none --no-transfer --no-abort-on-failure'
        lines = f'printf "%s\\n" "$@" >"$0/hosts"; {shlex.quote(mpiexec)} {options} {there} &'
        arguments = list(names)
    elif len(names) == int(facts["lines"]):
        lines, arguments = f"pbsdsh -- {there} &", []
    else:  # Without -n, pbsdsh starts a copy for each line of the node file.
        positions = dict(zip((host.name for host in allocation.hosts), facts["positions"].split(","), strict=True))
        lines, arguments = f'for n; do pbsdsh -n "$n" -- {there} & done', [positions[name] for name in names]
    return [(["/bin/sh", "-c", _HERE.format(launch=lines), folder, *arguments], dict(os.environ))]
