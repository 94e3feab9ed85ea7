"""The GPUs that this process has been granted, named as the vendor's mask names them."""

import os
import re
from collections.abc import Mapping
from glob import glob
from itertools import takewhile

from covey.model.nodes import MASKS, Vendor
from covey.sites.cpus import read_text

_INTEL, _MAX_SERIES = "0x8086", "0x0b"  # a PCI vendor, and how those cards' PCI ids begin


def find_gpus(env: Mapping[str, str], root: str = "") -> tuple[Vendor, tuple[str, ...]]:
    """Slurm sets every vendor's mask at once, so the hardware decides whose counts. Failing that, the first set."""
    counts = {vendor: _count_devices(vendor, env, root) for vendor in MASKS}
    present = [vendor for vendor in MASKS if counts[vendor]]
    named = [vendor for vendor in MASKS if MASKS[vendor] in env or (vendor == "amd" and "HIP_VISIBLE_DEVICES" in env)]
    if not present and not named:
        return "", ()
    vendor = next((vendor for vendor in present if vendor in named), (present or named)[0])
    mask = env.get(MASKS[vendor])
    if vendor == "intel" and mask in ("", "default"):
        mask = None
    devices = [str(n) for n in range(counts[vendor])] if mask is None else _split(mask)
    if vendor == "nvidia" and counts[vendor]:
        # CUDA stops at the first index that the machine lacks, so a mask meant for a larger one does no harm.
        devices = list(takewhile(lambda name: not name.isdecimal() or int(name) < counts[vendor], devices))
    second = env.get("HIP_VISIBLE_DEVICES", env.get("CUDA_VISIBLE_DEVICES"))
    if vendor == "amd" and second is not None and second != mask:
        # HIP's mask counts within ROCr's. One that repeats it, as Slurm's does, means the same devices.
        picks = [int(pick) for pick in _split(second) if pick.isdecimal()]
        devices = [devices[n] for n in picks if n < len(devices)] if devices or mask is not None else _split(second)
    return vendor, tuple(dict.fromkeys(devices))


def _split(mask: str) -> list[str]:
    """A mask ends at its first invalid entry, such as -1 or Slurm's NoDevFiles."""
    devices = []
    for entry in map(str.strip, mask.split(",")):
        if not entry.replace(".", "").isdecimal() and not entry.startswith(("GPU-", "MIG-")):
            break
        devices.append(entry)
    return devices


def _count_devices(vendor: Vendor, env: Mapping[str, str], root: str) -> int:
    """Those that can be opened: a control group hides the others from the vendor's numbering too."""
    if vendor == "nvidia":
        return sum(map(_opens, glob(f"{root}/dev/nvidia[0-9]*")))
    if vendor == "amd":  # ROCm numbers the compute driver's nodes. Each partition of a card is one.
        nodes = " ".join(map(read_text, glob(f"{root}/sys/class/kfd/kfd/topology/nodes/*/properties")))
        return sum(_opens(f"{root}/dev/dri/renderD{minor}") for minor in re.findall(r"drm_render_minor (\d+)", nodes))
    count = 0
    for node in glob(f"{root}/sys/class/drm/renderD*"):
        if read_text(f"{node}/device/vendor") == _INTEL and _opens(f"{root}/dev/dri/{os.path.basename(node)}"):
            count += 1 if env.get("ZE_FLAT_DEVICE_HIERARCHY") == "COMPOSITE" else _count_tiles(f"{node}/device")
    return count


def _count_tiles(card: str) -> int:
    """Level Zero numbers tiles. The xe driver lists them. Under i915, a second `gt` is one only on the Max series."""
    tiles = glob(f"{card}/tile[0-9]*")
    if not tiles and read_text(f"{card}/device").startswith(_MAX_SERIES):
        tiles = glob(f"{card}/drm/card*/gt/gt[0-9]*")
    return len(tiles) or 1


def _opens(path: str) -> bool:
    """Opening a GPU can take a second while it wakes. The kernel applies the same rules to this question."""
    return os.access(path, os.R_OK | os.W_OK)
