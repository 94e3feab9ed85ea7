"""Finds the GPUs that this process has been granted, and names them as the vendor's mask does.

A mask is a variable such as CUDA_VISIBLE_DEVICES. `root` is put before every path in /dev and /sys, so that tests can
describe other machines.
"""

import os
import re
from collections.abc import Mapping
from glob import glob
from itertools import takewhile

from covey.model.nodes import MASKS, Vendor
from covey.sites.hardware.cpus import read_kernel_file

_INTEL_PCI_VENDOR = "0x8086"
_INTEL_MAX_SERIES = "0x0b"  # The PCI ids of those cards begin with this.


def find_gpus(env: Mapping[str, str], root: str = "") -> tuple[Vendor, tuple[str, ...]]:
    """Return the vendor and the names of the devices. The vendor is empty if there is no sign of any."""
    counts: dict[Vendor, int] = {
        "nvidia": _count_nvidia(root),
        "amd": _count_amd(root),
        "intel": _count_intel(env, root),
    }
    vendor = _choose_vendor(counts, env)
    if not vendor:
        return "", ()
    mask = env.get(MASKS[vendor])
    if vendor == "intel" and mask in ("", "default"):
        mask = None
    count = counts[vendor]
    devices = [str(index) for index in range(count)] if mask is None else _split_mask(mask)
    if vendor == "nvidia" and count:
        # CUDA stops at the first index that the machine lacks, so a mask meant for a larger one does no harm.
        devices = list(takewhile(lambda name: not name.isdecimal() or int(name) < count, devices))
    if vendor == "amd":
        devices = _within_hip_mask(devices, mask, env)
    return vendor, tuple(dict.fromkeys(devices))


def _choose_vendor(counts: Mapping[Vendor, int], env: Mapping[str, str]) -> Vendor:
    """Return the vendor whose mask counts. Slurm sets every vendor's at once, so the hardware decides if it can."""
    present = [vendor for vendor in MASKS if counts[vendor]]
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


def _count_nvidia(root: str) -> int:
    return len([path for path in glob(f"{root}/dev/nvidia[0-9]*") if _can_open(path)])


def _count_amd(root: str) -> int:
    """Count the nodes of the compute driver, as ROCm does. Each partition of a card is one."""
    properties = " ".join(map(read_kernel_file, glob(f"{root}/sys/class/kfd/kfd/topology/nodes/*/properties")))
    minors = re.findall(r"drm_render_minor (\d+)", properties)
    return len([minor for minor in minors if _can_open(f"{root}/dev/dri/renderD{minor}")])


def _count_intel(env: Mapping[str, str], root: str) -> int:
    """Count tiles, as Level Zero does unless it is told to count whole cards."""
    counts_cards = env.get("ZE_FLAT_DEVICE_HIERARCHY") == "COMPOSITE"
    count = 0
    for node in glob(f"{root}/sys/class/drm/renderD*"):
        is_intel = read_kernel_file(f"{node}/device/vendor") == _INTEL_PCI_VENDOR
        if is_intel and _can_open(f"{root}/dev/dri/{os.path.basename(node)}"):
            count += 1 if counts_cards else _count_tiles(f"{node}/device")
    return count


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
