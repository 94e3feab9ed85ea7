"""Slurm: jobs, the allocation that a process is in, and steps within it."""

import math
import os
import re
import shlex
import shutil
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby

from covey.model.errors import InputError, RunError
from covey.model.pilots import Allocation, BatchJobStatus, Host, Options
from covey.sites import detached
from covey.sites.hosts import compress, expand
from covey.sites.scripts import Launch, answer, call, complaint, exec_line, hand_in, job_script, prelude
from covey.sites.variables import JOB_NODES, is_of_job, outside_job
from covey.system.processes import python_command

_WAITING = ("PENDING", "CONFIGURING", "REQUEUE", "RESV_DEL_HOLD", "SPECIAL_EXIT")
_ENDED = ("COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "NODE_FAIL", "PREEMPTED", "BOOT_FAIL", "DEADLINE", "OUT_OF_ME")
_UNKNOWN = "Invalid job id"
_IN_TOTAL = "gpus_in_total"  # The job has asked with --gpus, and so Slurm refuses a step that asks by the node.


def submit(options: Options, name: str, words: Sequence[str], log: str, after: str | None) -> str:
    if "job" in options:
        return _enter(options, name, words, log, after)
    shared = [f"--job-name={name}", "--no-kill", "--no-requeue"]
    shared += [f"--{key}={options[key]}" for key in ("account", "qos", "begin", "deadline") if key in options]
    if "walltime" in options:
        shared.append(f"--time={math.ceil(options['walltime'] / 60)}")
    # The job before this one has waited for the user's dependency.
    if dependency := f"afterany:{after.partition(';')[0]}" if after else options.get("dependency"):
        shared += [f"--dependency={dependency}", "--kill-on-invalid-dep=yes"]
    # Slurm reads % as a pattern, and drops backslashes. The script opens the log itself; this is for Slurm's messages.
    output = os.devnull if "\\" in log else log.replace("%", "%%")
    command = ["sbatch", "--parsable", "--export=ALL", f"--output={output}", "--open-mode=append"]
    command += shared + _request(options)
    for part in options.get("component", ()):
        inherited = {"partition": options["partition"]} if "partition" in options else {}
        command += [":", *shared, *_request(inherited | part)]
    script = job_script(options, words, log, login=False)
    return hand_in(command, outside_job(os.environ), script, "Socket timed out|Unable to contact slurm controller")


def _request(part: Options) -> list[str]:
    words = [f"--nodes={part.get('nodes', 1)}"]
    words += ["--ntasks-per-node=1", f"--cpus-per-task={part['cores']}"] if "cores" in part else ["--exclusive"]
    words += [f"--{key}={part[key]}" for key in ("partition", "constraint") if key in part]
    if gres := ",".join(filter(None, (part.get("gpus") and f"gpu:{part['gpus']}", part.get("gres")))):
        words.append(f"--gres={gres}")
    if "memory" in part:
        words.append(f"--mem={math.ceil(part['memory'] / 2**20)}M")
    return words + shlex.split(" ".join(part.get("extra", ())))


def _enter(options: Options, name: str, words: Sequence[str], log: str, after: str | None) -> str:
    """Use an allocation that exists. The pilot is one step of it, so the allocation outlasts the pilot."""
    id = options["job"]
    done = call(["scontrol", "--oneliner", "show", "job", id], os.environ)
    if done.returncode:
        raise (InputError if _UNKNOWN in done.stderr else RunError)(f"job {id}: {complaint(done)}")
    if (state := _field(done.stdout, "JobState")).startswith((*_ENDED, "COMPLETING")):
        raise InputError(f"job {id} has ended ({state})")
    script = "\n".join([*prelude(options, login=False), exec_line(words, options.get("python", ""))])
    command = [*python_command(__name__), id, "/bin/bash", "-c", script]
    return detached.start(name, command, outside_job(os.environ), log, after)


def main() -> None:
    """Wait for a job to start, and become an srun of a command on its first node."""
    id, *words = sys.argv[1:]
    try:
        while poll([id])[id].state == "queued":
            time.sleep(15)
    except RunError as error:
        raise SystemExit(f"covey: {error}") from None
    allocation = find_allocation({**os.environ, "SLURM_JOB_ID": id})
    if not allocation:
        raise SystemExit(f"covey: job {id} is not running")
    [(command, env)] = launch(allocation, [allocation.hosts[0].name], words)
    os.execvpe(command[0], command, env)


def _for_queries(env: Mapping[str, str]) -> dict[str, str]:
    """A user's defaults, such as SQUEUE_PARTITION, would hide jobs."""
    return {name: value for name, value in env.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}


def _list(cluster: str, selection: Sequence[str]) -> dict[str, BatchJobStatus]:
    command = ["squeue", "--noheader", "--all", "--states=all", "--Format=JobID:|,State:|,exit_code:|,Reason:|"]
    done = call([*command, *selection, *_on(cluster)], _for_queries(os.environ))
    if done.returncode and _UNKNOWN not in done.stderr:
        raise RunError(complaint(done))
    jobs = {}
    for id, state, status, reason in re.findall(r"(?m)^(\d+)\|(\w+)\|([\d:]*)\|(.*)\|$", done.stdout):
        id += f";{cluster}" if cluster else ""
        if state.startswith(_ENDED):
            code = _exit_code(status)
            own = state == "COMPLETED" or (state == "FAILED" and code)  # In other states, Slurm has made it up.
            jobs[id] = BatchJobStatus("ended", state, code if own else None)
        elif state.startswith(_WAITING):
            jobs[id] = BatchJobStatus("queued", "" if reason == "None" else reason)
        else:
            jobs[id] = BatchJobStatus("running", "" if state == "RUNNING" else state)
    return jobs


def _exit_code(status: str) -> int:
    """Newer versions of squeue print `CODE:SIGNAL`, and older ones the number that `wait` gave."""
    code, colon, signal = status.partition(":")
    number = int(code or 0)
    return (-int(signal) or number) if colon else (-(number & 127) or number >> 8 & 255)


def _on(cluster: str) -> list[str]:
    return [f"--clusters={cluster}"] if cluster else []


def find(options: Options, name: str) -> str | None:
    named = re.search(r"(?:^| )(?:-M ?|--clusters?[= ])(\S+)", " ".join(options.get("extra", ())))
    for cluster in named[1].split(",") if named else [""]:
        jobs = _list(cluster, [f"--user={os.getuid()}", f"--name={name}"])
        if live := [id for id, job in jobs.items() if job.state != "ended"]:
            return min(live, key=lambda id: (len(id), id))  # of a heterogeneous job, its first component
    return None


def poll(ids: Sequence[str]) -> dict[str, BatchJobStatus]:
    """sbatch gives `ID;CLUSTER` for a job that has gone to another cluster."""
    known: dict[str, BatchJobStatus] = {}
    for cluster in {id.partition(";")[2] for id in ids}:
        numbers = [id.partition(";")[0] for id in ids if id.partition(";")[2] == cluster]
        known |= _list(cluster, [f"--jobs={','.join(numbers)}"])
    return {id: known.get(id, BatchJobStatus("ended", "Slurm no longer knows it")) for id in ids}


def cancel(id: str) -> None:
    number, _, cluster = id.partition(";")
    answer(["scancel", "--quiet", *_on(cluster), number], _for_queries(os.environ))


def find_allocation(env: Mapping[str, str]) -> Allocation | None:
    """Slurm's own account comes first: a step overwrites the variables, and they say little of other nodes."""
    id = env["SLURM_JOB_ID"]
    try:
        done = call(["scontrol", "--details", "show", "job", id], {**env, "SLURM_TIME_FORMAT": "%s"}, timeout=30)
    except RunError:
        done = None
    if done and not done.returncode:
        return read_job(done.stdout, id)
    if done and _UNKNOWN in done.stderr:  # The variables have outlived their job.
        return None
    # In a container there may be no way to the other nodes.
    return _read_variables(env) if shutil.which("srun", path=env.get("PATH")) else None


def _field(record: str, name: str) -> str:
    match = re.search(rf"(?:^|\s){name}=(\S*)", record)
    return match[1] if match else ""


def read_job(text: str, id: str) -> Allocation | None:
    """From `scontrol --details show job`. It lists every component of a job, and every element of an array."""
    records = [record for record in re.split(r"(?m)^(?=JobId=)", text) if id in _ids(record)]
    records = [record.partition("\n")[2] for record in records]  # The first line has the job's name, which is any text.
    groups, ends = [], []
    for record in records:
        if _field(record, "JobState") != "RUNNING":
            return None
        hosts = []
        for names, cpus, memory, gres in re.findall(
            r"(?m)^ +Nodes=(\S+) CPU_IDs=(\S+) Mem=(\d+) GRES\S*?=(.*)", record
        ):
            cores = len(expand(f"[{cpus}]"))
            gpus = sum(map(int, re.findall(r"(?:^|,)gpu(?::[^:,(]+)??(?::|\(CNT:)(\d+)(?=[(),]|$)", gres.strip())))
            size = _size(memory) or _size(_field(record, "MinMemoryNode"))
            size = size or cores * _size(_field(record, "MinMemoryCPU"))
            # Where Slurm does not manage GPUs, the launcher looks for itself.
            hosts += [Host(name, cores, gpus or None, size or None) for name in expand(names)]
        order = {name: position for position, name in enumerate(expand(_field(record, "NodeList")))}
        groups.append(sorted(hosts, key=lambda host: order.get(host.name, 0)) or list(map(Host, order)))
        if (end := _field(record, "EndTime")).isdecimal() and _field(record, "TimeLimit") != "UNLIMITED":
            ends.append(float(end))
    in_total = any("gpu" in _field(record, "TresPerJob") for record in records)
    return _allocation(id, groups, min(ends, default=None), in_total) if groups else None


def _ids(record: str) -> tuple[str, str]:
    return _field(record, "JobId"), _field(record.partition(" JobName=")[0], "HetJobId")


def _size(text: str) -> int:
    match = re.fullmatch(r"([\d.]+)([MGT]?)", text)
    return int(float(match[1]) * 1024 ** (2 + "MGT".index(match[2]))) if match else 0


def _read_variables(env: Mapping[str, str]) -> Allocation | None:
    groups = []
    for suffix in [f"_HET_GROUP_{n}" for n in range(int(env.get("SLURM_HET_SIZE", 0)))] or [""]:
        names = expand(env.get(f"SLURM_JOB_NODELIST{suffix}", ""))
        runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", env.get(f"SLURM_JOB_CPUS_PER_NODE{suffix}", ""))
        cores = [int(count) for count, times in runs for _ in range(int(times or 1))]
        if not names or len(names) != len(cores):
            return None
        per_node, per_cpu = (_size(env.get(f"SLURM_MEM_PER_{unit}{suffix}", "")) for unit in ("NODE", "CPU"))
        groups.append(
            [Host(name, n, None, per_node or n * per_cpu or None) for name, n in zip(names, cores, strict=True)]
        )
    end = env.get("SLURM_JOB_END_TIME", "")
    return _allocation(env["SLURM_JOB_ID"], groups, float(end) if end.isdecimal() else None)


def _allocation(id: str, groups: list[list[Host]], ends: float | None, in_total: bool = False) -> Allocation:
    facts = [("job", id), (_IN_TOTAL, "")] if in_total else [("job", id)]
    if len(groups) > 1:
        facts.append(("groups", " ".join(compress(host.name for host in group) for group in groups)))
    hosts: dict[str, Host] = {}
    for group in groups:
        for host in group:
            hosts.setdefault(host.name, host)  # Components may share a node. One step can reach only one's part of it.
    return Allocation("slurm", tuple(hosts.values()), ends, facts=tuple(facts))


def by_component(allocation: Allocation, names: Sequence[str]) -> dict[int, list[str]]:
    groups = list(enumerate(dict(allocation.facts).get("groups", "").split()))
    group_of = {name: number for number, group in reversed(groups) for name in expand(group)}
    parts: dict[int, list[str]] = {}
    for name in names:
        parts.setdefault(group_of.get(name, 0), []).append(name)
    return dict(sorted(parts.items()))


def step_options(allocation: Allocation, component: int, names: Sequence[str]) -> list[str]:
    """For an srun that may use all that the job has on these hosts, beside any other step."""
    facts, gpus = dict(allocation.facts), {host.name: host.gpus or 0 for host in allocation.hosts}
    words = [f"--jobid={facts['job']}", "--overlap", "--whole", "--mem=0", "--export=ALL", "--quiet"]
    words += [f"--het-group={component}"] if "groups" in facts else []
    # By default a step repeats the job's request, which may not mention the GPUs of a whole node, or may not fit here.
    counts = [gpus[name] for name in names]
    if not any(counts):
        return words + ["--gres=none"] * any(gpus.values())
    even = len(set(counts)) == 1 and _IN_TOTAL not in facts
    return [*words, f"--gres=gpu:{counts[0]}" if even else f"--gpus={sum(counts)}"]


def step_environment(allocation: Allocation, env: Mapping[str, str]) -> dict[str, str]:
    """srun takes options from the variables of the job or step that calls it."""
    facts = dict(allocation.facts)
    kept = {name: value for name, value in env.items() if not is_of_job(name) or name.startswith("SLURM_ARRAY_")}
    parts = {"SLURM_HET_SIZE": str(len(facts["groups"].split()))} if "groups" in facts else {}
    return kept | {"SLURM_JOB_ID": facts["job"]} | parts


def launch(allocation: Allocation, names: Sequence[str], words: Sequence[str]) -> list[Launch]:
    """One srun for all hosts that are alike.

    A step across components gives its input to the first alone, and one that asks for GPUs in total may not get all.
    """
    # Under OOMKillStep, one task that runs out of memory would end every launcher. Older versions lack the option.
    env = step_environment(allocation, os.environ) | {"SLURM_OOM_KILL_STEP": "0"}
    env[JOB_NODES] = f"{len(allocation.hosts)} {compress(host.name for host in allocation.hosts)} "
    env[JOB_NODES] += show_counts(host.cores or 1 for host in allocation.hosts)
    gpus, apart = {host.name: host.gpus for host in allocation.hosts}, _IN_TOTAL in dict(allocation.facts)
    alike: dict[tuple[int, object], list[str]] = {}
    for component, hosts in by_component(allocation, names).items():
        for name in hosts:
            alike.setdefault((component, name if apart and gpus[name] else gpus[name]), []).append(name)
    launches = []
    for (component, _), hosts in alike.items():
        options = [*step_options(allocation, component, hosts), "--cpu-bind=none", "--mpi=none", "--input=all"]
        options += ["--no-kill", "--kill-on-bad-exit=0", "--wait=0"]
        options += [f"--nodes={len(hosts)}", f"--ntasks={len(hosts)}", f"--nodelist={compress(hosts)}"]
        launches.append((["srun", *options, *words], env))
    return launches


def show_counts(counts: Iterable[int]) -> str:
    """As in SLURM_TASKS_PER_NODE: `4(x2),1`."""
    runs = ((count, len(list(run))) for count, run in groupby(counts))
    return ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in runs)
