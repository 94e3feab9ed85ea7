"""Which CPUs and GPUs tasks get on the nodes of large machines, laid out in files as their manuals describe them."""

import os
import random
from pathlib import Path
from typing import NamedTuple

import pytest

from covey.core.launcher.allocator import NodeAllocator
from covey.executors.environment import share_of
from covey.model.nodes import MASKS
from covey.model.pilots import Allocation, Host
from covey.model.task_spec import GPU, Needs
from covey.sites.hardware import launcher_shares
from covey.sites.launcher_plans import find_hardware


class Layout(NamedTuple):
    """A node with two threads for each core. CPU n and CPU n + cores are the threads of core n."""

    cores: int
    domains: int
    vendor: str = ""
    gpu_domains: tuple[int, ...] = ()  # by card
    reserved: tuple[int, ...] = ()  # the cores that the site keeps for itself


MI250X = Layout(64, 4, "amd", (3, 3, 1, 1, 0, 0, 2, 2), tuple(range(0, 64, 8)))
LAYOUTS = {
    "aurora": Layout(104, 2, "intel", (0, 0, 0, 1, 1, 1), (0, 52)),
    "polaris": Layout(32, 4, "nvidia", (3, 2, 1, 0)),
    "frontier": MI250X,
    "lumi-g": MI250X,
    "lumi-c": Layout(128, 8),
    "perlmutter-cpu": Layout(128, 8),
    "perlmutter-gpu": Layout(64, 4, "nvidia", (3, 2, 1, 0)),
}


def files_of(layout):
    size = layout.cores // layout.domains
    for domain in range(layout.domains):
        spans = (f"{first}-{first + size - 1}" for first in (domain * size, domain * size + layout.cores))
        yield f"sys/devices/system/node/node{domain}/cpulist", ",".join(spans)
    for cpu in range(2 * layout.cores):
        core = cpu % layout.cores
        yield f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list", f"{core},{core + layout.cores}"
    for card, domain in enumerate(layout.gpu_domains):
        bus = 0x11 + 0x10 * card
        address = f"0000:{bus:02x}:00.0"
        minor = len(layout.gpu_domains) - 1 - card  # The kernel's numbers need not follow the vendor's.
        yield f"sys/bus/pci/devices/{address}/numa_node", str(domain)
        if layout.vendor == "nvidia":
            facts = f"Model: \t\t NVIDIA A100\nGPU UUID: \t GPU-{card}abc-1234\nDevice Minor: \t {minor}\n"
            yield f"proc/driver/nvidia/gpus/{address}/information", facts
            yield f"dev/nvidia{minor}", ""
            continue
        yield f"dev/dri/renderD{128 + minor}", ""
        if layout.vendor == "amd":
            facts = f"location_id {bus << 8}\ndomain 0\ndrm_render_minor {128 + minor}\n"
            yield f"sys/class/kfd/kfd/topology/nodes/{layout.domains + card}/properties", facts
        else:
            yield f"sys/bus/pci/devices/{address}/vendor", "0x8086"
            yield from ((f"sys/bus/pci/devices/{address}/tile{tile}/id", "") for tile in (0, 1))
            yield f"sys/class/drm/renderD{128 + minor}/device", Path(f"../../../bus/pci/devices/{address}")


class Node:
    """A launcher's hardware, on which tasks are placed."""

    def __init__(self, layout, hardware):
        self.layout = layout
        self.hardware = hardware
        self.allocator = NodeAllocator(hardware.capacity)

    def cores_of(self, lease):
        """The physical core of each of a lease's CPUs."""
        return [self.hardware.cpus[core] % self.layout.cores for core in lease.cores]

    def place(self, count=1, **needs):
        """The GPU and the physical cores of each rank of so many new tasks."""
        ranks = needs.get("ranks", 1)
        leases = [self.allocator.allocate(Needs(**needs)) for _ in range(count)]
        return [
            (
                [self.hardware.gpus[gpu] for gpu in share_of(lease.gpus, n, ranks)],
                share_of(self.cores_of(lease), n, ranks),
            )
            for lease in leases
            for n in range(ranks)
        ]


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.setattr(launcher_shares, "_claim", lambda cpu: True)
    for name in (*MASKS.values(), "ZE_FLAT_DEVICE_HIERARCHY"):
        monkeypatch.delenv(name, raising=False)

    def build(name, system="slurm", reserve=0, **grant):
        layout = LAYOUTS[name]
        for file, content in files_of(layout):
            path = tmp_path / file
            path.parent.mkdir(parents=True, exist_ok=True)
            if not path.exists():
                path.symlink_to(content) if isinstance(content, Path) else path.write_text(content + "\n")
        cpus = {cpu for cpu in range(2 * layout.cores) if cpu % layout.cores not in layout.reserved}
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: cpus)
        host = Host("host", **grant)
        return Node(layout, find_hardware(host, "", Allocation(system, (host,), reserve=reserve), str(tmp_path)))

    return build


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_thread_counts_and_every_physical_core_is_used_before_a_second_one(node, name):
    node = node(name)
    physical = node.layout.cores - len(node.layout.reserved)
    assert node.hardware.capacity.cores == 2 * physical
    for _ in range(2):
        assert len({core for _, [core] in node.place(physical)}) == physical
    assert node.allocator.allocate(Needs()) is None


@pytest.mark.parametrize(("name", "reserve"), [("polaris", 0), ("frontier", 1), ("aurora", 3)])
def test_no_task_shares_a_physical_core_while_one_is_idle_however_tasks_come_and_go(node, name, reserve):
    node = node(name, reserve=reserve)
    everything = {cpu % node.layout.cores for cpu in node.hardware.cpus}
    draw = random.Random(1)
    leases = []
    for _ in range(600):
        busy = {core for lease in leases for core in node.cores_of(lease)}
        needs = Needs(draw.choice([1, 1, 3, 16]), draw.choice([0, 0, 250, GPU]), ranks=draw.choice([0, 0, 2]))
        if lease := node.allocator.allocate(needs):
            leases.append(lease)
            assert len(set(node.cores_of(lease)) - busy) == min(len(lease.cores), len(everything - busy))
        else:
            for _ in range(draw.randint(1, len(leases))):
                node.allocator.release(leases.pop(draw.randrange(len(leases))))
        node.allocator.check(leases)


@pytest.mark.parametrize("ask", [{"ranks": 128}, {"ranks": 128, "cores": 2}, {"ranks": 128, "nodes": 1}])
def test_each_of_128_ranks_has_a_physical_core_to_itself(node, ask):
    assert sorted(list(set(cores)) for _, cores in node("perlmutter-cpu").place(**ask)) == [[n] for n in range(128)]


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("as_ranks", [False, True])
@pytest.mark.parametrize(
    ("name", "cores", "first_cores"),
    [
        ("polaris", 8, [24, 16, 8, 0]),
        ("perlmutter-gpu", 16, [48, 32, 16, 0]),
        ("frontier", 7, [49, 57, 17, 25, 1, 9, 33, 41]),
        ("lumi-g", 7, [49, 57, 17, 25, 1, 9, 33, 41]),
    ],
)
def test_a_task_gets_the_cores_that_the_site_gives_for_its_gpu(node, name, cores, first_cores, as_ranks, threads):
    gpus = len(first_cores)
    node = node(name, cores=threads * cores * gpus, gpus=gpus)
    placed = node.place(cores=cores, gpus=GPU, **{"ranks" if as_ranks else "count": gpus})
    assert placed == [([str(gpu)], list(range(first, first + cores))) for gpu, first in enumerate(first_cores)]


def test_the_ranks_of_a_whole_node_get_both_threads_of_their_gpus_cores(node):
    assert [sorted(set(cores)) for _, cores in node("polaris").place(nodes=1, ranks=4, gpus=GPU)] == [
        list(range(first, first + 8)) for first in (24, 16, 8, 0)
    ]


@pytest.mark.parametrize(("hierarchy", "gpus"), [("COMPOSITE", 6), ("FLAT", 12)])
def test_auroras_cards_or_tiles_get_cores_of_their_own_socket(node, monkeypatch, hierarchy, gpus):
    monkeypatch.setenv("ZE_FLAT_DEVICE_HIERARCHY", hierarchy)
    node = node("aurora", "pbs")
    placed = node.place(gpus, cores=8, gpus=GPU)
    assert [{core // 52 for core in cores} for _, cores in placed] == [{0}] * (gpus // 2) + [{1}] * (gpus // 2)
    assert len({core for _, cores in placed for core in cores}) == 8 * gpus
    assert node.hardware.numbering == (("ZE_FLAT_DEVICE_HIERARCHY", hierarchy),)


def test_a_grant_of_one_thread_for_each_core_uses_no_second_one(node):
    hardware = node("frontier", cores=56).hardware
    assert sorted(hardware.cpus) == [cpu for cpu in range(64) if cpu % 8] and not hardware.capacity.physical_cores


@pytest.mark.parametrize("mask", ["2,0", "GPU-2abc,GPU-0abc-1234"])
def test_a_mask_keeps_each_gpu_with_its_cores(node, monkeypatch, mask):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    assert node("polaris").place(2, gpus=GPU) == [([mask.split(",")[0]], [8]), ([mask.split(",")[1]], [24])]


def test_a_gpu_whose_cores_are_taken_is_chosen_last(node):
    node = node("polaris")
    leases = [node.allocator.allocate(Needs(cores=8)) for _ in range(4)]
    node.allocator.release(leases[0])
    assert node.place(gpus=GPU) == [(["3"], [0])]


def test_a_granted_gpu_that_is_not_there_is_reported_and_not_offered(node, monkeypatch):
    warnings = []
    monkeypatch.setattr("covey.system.log.warning", warnings.append)
    assert node("lumi-c", "ssh", gpus=2).hardware.gpus == ("0", "1") and not warnings  # The user has said so.
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    assert node("lumi-c", gpus=2).hardware.capacity.gpus == 0
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert node("polaris", gpus=6).hardware.gpus == ("0", "1", "2", "3")
    assert [warning.partition(" can")[0] for warning in warnings] == [
        "host was granted 2 GPUs, and only 0",
        "host was granted 6 GPUs, and only 4",
    ]


def test_a_task_that_names_a_type_gets_no_other(node, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    node = node("polaris", gpus=4, gpu_types=("v100", "a100", "v100", "a100"))
    a100 = Needs(gpus=GPU, gpu_types=("a100",))
    assert node.hardware.capacity.slots(a100) == 2
    leases = [node.allocator.allocate(a100) for _ in range(2)]
    assert [lease.gpus for lease in leases] == [(1,), (3,)]
    assert node.allocator.allocate(a100) is None and not node.allocator.would_fit_beside(leases, a100)
    assert node.hardware.numbering == (("CUDA_DEVICE_ORDER", "PCI_BUS_ID"),)
