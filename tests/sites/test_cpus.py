import os

import pytest

from covey.sites.hardware.cpus import granted_cores, granted_memory, numa_nodes, physical_cores, thread_by_thread

MIB = 1 << 20
ALL_MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
V1 = "5:memory:/slurm/job_7/step_0\n4:cpu,cpuacct:/slurm/job_7\n3:cpuset:/other\n1:name=systemd:/\n0::/\n"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Lays out /proc and /sys for a process that may run on 16 CPUs."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)))

    def build(membership, files, under="sys/fs/cgroup"):
        for name, text in {"proc/self/cgroup": membership, **{f"{under}/{n}": t for n, t in files.items()}}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}".rstrip() + "\n")
        return str(tmp_path)

    return build


@pytest.mark.parametrize(
    ("membership", "files", "memory"),
    [
        ("", {}, ALL_MEMORY),
        ("0::/job/step", {"job/step/memory.max": "max"}, ALL_MEMORY),
        ("0::/job/step", {"job/step/memory.max": 64 * MIB, "job/memory.max": 32 * MIB}, 32 * MIB),
        ("0::/job/step", {"job/step/memory.max": 16 * MIB, "job/memory.max": 32 * MIB}, 16 * MIB),
        ("0::/job", {"other/memory.max": MIB, "job/child/memory.max": MIB}, ALL_MEMORY),
        ("0::/", {"memory.max": 8 * MIB}, 8 * MIB),
        ("0::/pod:cri:1", {"pod:cri:1/memory.max": 8 * MIB}, 8 * MIB),
        (V1, {"memory/slurm/job_7/memory.limit_in_bytes": 48 * MIB}, 48 * MIB),
        (V1, {"memory/memory.limit_in_bytes": 9223372036854771712}, ALL_MEMORY),
        # A container that is told its path on the host, but has its own group mounted at the top.
        ("9:memory:/docker/f00", {"memory/memory.limit_in_bytes": 24 * MIB}, 24 * MIB),
    ],
)
def test_memory_is_the_tightest_limit_above_the_process(machine, membership, files, memory):
    assert granted_memory(machine(membership, files)) == memory


def v1_quota(quota):
    return {"cpu,cpuacct/slurm/cpu.cfs_quota_us": quota, "cpu,cpuacct/slurm/cpu.cfs_period_us": 50_000}


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("", {}, 16),
        ("0::/job", {"job/cpu.max": "max 100000"}, 16),
        ("0::/job/step", {"job/step/cpu.max": "800000 100000", "job/cpu.max": "300000 100000"}, 3),
        ("0::/job", {"job/cpu.max": "250000 100000"}, 3),
        ("0::/job", {"job/cpu.max": "10000 100000"}, 1),
        ("0::/job", {"job/cpu.max": "6400000 100000"}, 16),
        (V1, v1_quota(200_000), 4),
        (V1, v1_quota(-1), 16),
    ],
)
def test_cores_are_the_affinity_or_a_smaller_quota(machine, membership, files, cores):
    assert granted_cores(machine(membership, files)) == cores


def topology(machine, domains, siblings):
    files = {f"node/node{number}/cpulist": cpus for number, cpus in enumerate(domains)}
    for pair, text in siblings.items():
        files |= {f"cpu/cpu{cpu}/topology/thread_siblings_list": text for cpu in pair}
    return machine("", files, "sys/devices/system")


def test_a_domain_may_have_no_cpus(machine):
    assert numa_nodes(topology(machine, ["0,2", "", "1,3"], {})) == {0: 0, 1: 2, 2: 0, 3: 2}


def test_second_threads_come_after_all_first_ones(machine):
    root = topology(machine, ["0-5"], {(n, n + 1): f"{n}-{n + 1}" for n in (0, 2, 4)})
    assert thread_by_thread(physical_cores(range(6), root)) == [0, 2, 4, 1, 3, 5]
    assert thread_by_thread(physical_cores([0, 1, 3], root)) == [0, 3, 1]


def test_where_the_kernel_tells_nothing_each_cpu_is_a_core(tmp_path):
    assert physical_cores([0, 1, 5], str(tmp_path)) == [[0], [1], [5]]


def test_on_this_machine():
    cpus = sorted(os.sched_getaffinity(0))
    assert sorted(thread_by_thread(physical_cores(cpus))) == cpus
    assert 1 <= granted_cores() <= len(cpus)
    assert MIB < granted_memory() <= ALL_MEMORY
