"""Finds the GPUs that this process has been granted and where they are, and names them as the vendor's mask does.

A mask is a variable such as CUDA_VISIBLE_DEVICES. `root` is put before every path in /dev and /sys, so that tests can
describe other machines.
"""

import os
import re
from collections.abc import Mapping
from glob import glob
from itertools import takewhile
from typing import NamedTuple

from covey.model.nodes import MASKS, Vendor
from covey.sites.hardware.cpus import read_kernel_file

_INTEL_HIERARCHY = "ZE_FLAT_DEVICE_HIERARCHY"
_INTEL_PCI_VENDOR = "0x8086"
_INTEL_MAX_SERIES = "0x0b"  # The PCI ids of those cards begin with this.


class Gpus(NamedTuple):
    """The GPUs that a process may use. The vendor is empty if there is no sign of any."""

    vendor: Vendor = ""
    names: tuple[str, ...] = ()
    numa_nodes: tuple[int | None, ...] = ()  # the kernel's number for the NUMA domain of each, where it is known
    numbering: tuple[tuple[str, str], ...] = ()  # as in `Hardware`


class _Device(NamedTuple):
    """What a vendor's library counts as one GPU."""

    folder: str  # that of its PCI device in /sys
    uuid: str = ""


def find_gpus(env: Mapping[str, str], root: str = "", believe_mask: bool = True) -> Gpus:
    """Return the GPUs. With `believe_mask`, those that a mask names count even if the kernel shows no such device."""
    found: dict[Vendor, list[_Device]] = {
        "nvidia": _find_nvidia(root),
        "amd": _find_amd(root),
        "intel": _find_intel(env, root),
    }
    vendor = _choose_vendor(found, env)
    if not vendor:
        return Gpus()
    mask = env.get(MASKS[vendor])
    if vendor == "intel" and mask in ("", "default"):
        mask = None
    count = len(found[vendor])
    devices = [str(index) for index in range(count)] if mask is None else _split_mask(mask)
    if vendor == "nvidia" and count:
        # CUDA stops at the first index that the machine lacks, so a mask meant for a larger one does no harm.
        devices = list(takewhile(lambda name: not name.isdecimal() or int(name) < count, devices))
    if vendor == "amd":
        devices = _within_hip_mask(devices, mask, env)
    named = {name: _device_named(name, found[vendor]) for name in devices}
    if not believe_mask:  # A name that is no index, as that of a MIG instance, may be of any card that is there.
        named = {name: device for name, device in named.items() if device or (count and not name[0].isdecimal())}
    return Gpus(vendor, tuple(named), tuple(map(_numa_node_of, named.values())), _numbering(vendor, env))


def _device_named(name: str, devices: list[_Device]) -> _Device | None:
    index = name.partition(".")[0]  # Intel's masks name a tile as CARD.TILE.
    if index.isdecimal():
        return devices[int(index)] if int(index) < len(devices) else None
    return next((device for device in devices if device.uuid.startswith(name)), None)


def _numa_node_of(device: _Device | None) -> int | None:
    text = read_kernel_file(f"{device.folder}/numa_node") if device and device.folder else ""
    return int(text) if text.isdecimal() else None


def _numbering(vendor: Vendor, env: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    """Return the variables that decide which device an index means. A task's submitter may have had others."""
    if vendor == "intel":
        return ((_INTEL_HIERARCHY, env.get(_INTEL_HIERARCHY, "FLAT")),)
    if vendor == "nvidia" and "SLURM_JOB_ID" in env:
        # Slurm counts in this order. CUDA would put the fastest type first, and give a task another job's GPU.
        return (("CUDA_DEVICE_ORDER", "PCI_BUS_ID"),)
    return ()


def _choose_vendor(found: Mapping[Vendor, list[_Device]], env: Mapping[str, str]) -> Vendor:
    """Return the vendor whose mask counts. Slurm sets every vendor's at once, so the hardware decides if it can."""
    present = [vendor for vendor in MASKS if found[vendor]]
    masked = [vendor for vendor in MASKS if MASKS[vendor] in env or (vendor == "amd" and "HIP_VISIBLE_DEVICES" in env)]
    present_and_masked = [vendor for vendor in present if vendor in masked]
    candidates = present_and_masked or present or masked
    return candidates[0] if candidates else ""


def _within_hip_mask(devices: list[str], rocr_mask: str | None, env: Mapping[str, str]) -> list[str]:
    """Narrow AMD's devices by HIP's mask, which counts within those that ROCr's mask leaves."""
    hip_mask = env.get("HIP_VISIBLE_DEVICES", env.get("CUDA_VISIBLE_DEVICES"))
    if hip_mask is None or hip_mask == rocr_mask:  # One that repeats ROCr's, as Slurm's does, means the same devices.
        return devices
    if not devices and rocr_mask is None:  # No device can be seen, so HIP's mask is all there is to go by.
        return _split_mask(hip_mask)
    indices = [int(entry) for entry in _split_mask(hip_mask) if entry.isdecimal()]
    return [devices[index] for index in indices if index < len(devices)]


def _split_mask(mask: str) -> list[str]:
    """Return the devices in a mask. It ends at its first invalid entry, such as -1 or Slurm's NoDevFiles."""
    devices = []
    for entry in map(str.strip, mask.split(",")):
        if not entry.replace(".", "").isdecimal() and not entry.startswith(("GPU-", "MIG-")):
            break
        devices.append(entry)
    return devices


def _find_nvidia(root: str) -> list[_Device]:
    """List the cards in the order of their PCI addresses, in which CUDA counts cards that are alike."""
    described = {}
    for folder in glob(f"{root}/proc/driver/nvidia/gpus/*"):
        facts = dict(re.findall(r"(?m)^(GPU UUID|Device Minor):\s*(\S+)", read_kernel_file(f"{folder}/information")))
        device = _Device(f"{root}/sys/bus/pci/devices/{os.path.basename(folder)}", facts.get("GPU UUID", ""))
        described[f"{root}/dev/nvidia{facts.get('Device Minor')}"] = device
    return sorted(described.get(path, _Device("")) for path in glob(f"{root}/dev/nvidia[0-9]*") if _can_open(path))


def _find_amd(root: str) -> list[_Device]:
    """List the nodes of the compute driver, as ROCm does. Each partition of a card is one."""
    devices = []
    for folder in sorted(glob(f"{root}/sys/class/kfd/kfd/topology/nodes/*"), key=lambda path: (len(path), path)):
        facts = dict(re.findall(r"(\w+) (\d+)", read_kernel_file(f"{folder}/properties")))
        if _can_open(f"{root}/dev/dri/renderD{facts.get('drm_render_minor')}"):
            bus, slot = divmod(int(facts.get("location_id", 0)) >> 3, 32)  # The lowest bits number the partitions.
            devices.append(
                _Device(f"{root}/sys/bus/pci/devices/{int(facts.get('domain', 0)):04x}:{bus:02x}:{slot:02x}.0")
            )
    return devices


def _find_intel(env: Mapping[str, str], root: str) -> list[_Device]:
    """List tiles in the order of their PCI addresses, as Level Zero does unless it is told to count whole cards."""
    counts_cards = env.get(_INTEL_HIERARCHY) == "COMPOSITE"
    devices = []
    for node in glob(f"{root}/sys/class/drm/renderD*"):
        card = os.path.realpath(f"{node}/device")
        is_intel = read_kernel_file(f"{card}/vendor") == _INTEL_PCI_VENDOR
        if is_intel and _can_open(f"{root}/dev/dri/{os.path.basename(node)}"):
            devices += [_Device(card)] * (1 if counts_cards else _count_tiles(card))
    return sorted(devices)


def _count_tiles(card: str) -> int:
    """Count a card's tiles. The xe driver lists them. Under i915, a second `gt` is one only on the Max series."""
    tiles = glob(f"{card}/tile[0-9]*")
    if not tiles and read_kernel_file(f"{card}/device").startswith(_INTEL_MAX_SERIES):
        tiles = glob(f"{card}/drm/card*/gt/gt[0-9]*")
    return len(tiles) or 1


def _can_open(device: str) -> bool:
    """Tell whether a device may be opened. A control group hides the others from the vendor's numbering too.

    Really opening a GPU can take a second while it wakes. The kernel applies the same rules to this question.
    """
    return os.access(device, os.R_OK | os.W_OK)
