import pytest

from covey.sites.hardware import gpus

CUDA, ROCR, HIP, ZE = "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"
PCI = {"nvidia": "0x10de", "amd": "0x1002", "intel": "0x8086"}
KFD = "sys/class/kfd/kfd/topology/nodes/{}/properties"


def find_gpus(env, root):
    found = gpus.find_gpus(env, root)
    return found.vendor, found.names


@pytest.fixture
def write(tmp_path):
    def put(name, text=""):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    return put


@pytest.fixture
def machine(tmp_path, write):
    """Lays out /dev and /sys for so many GPUs of each vendor."""

    def build(**counts):
        for number, vendor in enumerate((vendor for vendor, count in counts.items() for _ in range(count)), 128):
            write(f"sys/class/drm/renderD{number}/device/vendor", PCI[vendor] + "\n")
            write(f"dev/dri/renderD{number}")
            if vendor == "amd":
                write(KFD.format(number), f"simd_count 304\ndrm_render_minor {number}\n")
        write(KFD.format(0), "simd_count 0\ndrm_render_minor 0\n")  # the processor
        if "nvidia" in counts:
            for suffix in ("ctl", "-uvm", "-modeset", *range(counts["nvidia"])):
                write(f"dev/nvidia{suffix}")
        return str(tmp_path)

    return build


def test_no_gpus(machine):
    assert find_gpus({}, machine()) == ("", ())


@pytest.mark.parametrize("vendor", PCI)
def test_without_a_mask_all_devices_count(machine, vendor):
    assert find_gpus({}, machine(**{vendor: 3})) == (vendor, ("0", "1", "2"))


def test_a_device_that_cannot_be_opened_does_not_count(machine, tmp_path):
    root = machine(amd=3)
    (tmp_path / "dev/dri/renderD128").unlink()
    assert find_gpus({}, root) == ("amd", ("0", "1"))


def test_each_partition_of_an_amd_card_counts(machine, write):
    root = machine(amd=1)
    for minor in range(129, 136):  # The driver makes all seven, whatever the mode, and they have no PCI device.
        write(f"dev/dri/renderD{minor}")
    for minor in (129, 130):
        write(KFD.format(minor), f"simd_count 304\ndrm_render_minor {minor}\n")
    assert find_gpus({}, root) == ("amd", ("0", "1", "2"))


@pytest.mark.parametrize(
    ("model", "part", "hierarchy", "count"),
    [
        ("0x0bd6", "drm/card0/gt/gt", None, 4),
        ("0x0bd6", "tile", "COMBINED", 4),
        ("0x0bd6", "drm/card0/gt/gt", "COMPOSITE", 2),
        ("0x7d55", "drm/card0/gt/gt", None, 2),  # Its second `gt` is for video.
    ],
)
def test_intels_tiles_count_as_level_zero_numbers_them(machine, write, model, part, hierarchy, count):
    root = machine(intel=2)
    for card in ("sys/class/drm/renderD128/device", "sys/class/drm/renderD129/device"):
        write(f"{card}/device", model + "\n")
        for tile in (0, 1):
            write(f"{card}/{part}{tile}/id")
    assert len(find_gpus({"ZE_FLAT_DEVICE_HIERARCHY": hierarchy} if hierarchy else {}, root)[1]) == count


def test_a_card_is_preferred_to_the_processors_own_graphics(machine):
    assert find_gpus({}, machine(intel=1, nvidia=2)) == ("nvidia", ("0", "1"))


def test_a_mask_chooses_between_vendors(machine):
    assert find_gpus({ROCR: "1"}, machine(nvidia=1, amd=2)) == ("amd", ("1",))


@pytest.mark.parametrize("vendor", PCI)
def test_when_slurm_sets_every_mask_the_hardware_decides(machine, vendor):
    assert find_gpus(dict.fromkeys([CUDA, ROCR, ZE], "2,3"), machine(**{vendor: 4})) == (vendor, ("2", "3"))


@pytest.mark.parametrize(("name", "vendor"), [(CUDA, "nvidia"), (ROCR, "amd"), (HIP, "amd"), (ZE, "intel")])
def test_a_mask_is_believed_where_no_device_is_seen(machine, name, vendor):
    assert find_gpus({name: "4,7"}, machine()) == (vendor, ("4", "7"))


@pytest.mark.parametrize(
    ("mask", "devices"),
    [
        ("3, 1", ("3", "1")),
        ("1,1", ("1",)),
        ("", ()),
        ("NoDevFiles", ()),
        ("0,2,-1,1", ("0", "2")),
        ("2,3,4,5,0", ("2", "3")),
        ("GPU-8932f937,MIG-c7384736", ("GPU-8932f937", "MIG-c7384736")),
    ],
)
def test_cuda_masks(machine, mask, devices):
    assert find_gpus({CUDA: mask}, machine(nvidia=4)) == ("nvidia", devices)


@pytest.mark.parametrize(
    ("env", "devices"),
    [
        ({ROCR: "4,5,6", HIP: "2,0"}, ("6", "4")),
        ({ROCR: "4,5", HIP: "1,2"}, ("5",)),
        ({ROCR: "4,5", HIP: "1", CUDA: "0"}, ("5",)),
        ({HIP: "1,7"}, ("1", "7")),
        ({CUDA: "3"}, ("3",)),
        ({ROCR: "", HIP: "0"}, ()),
        ({ROCR: "4,5", HIP: ""}, ()),
    ],
)
def test_amds_second_mask_counts_within_the_first(machine, env, devices):
    assert find_gpus(env, machine(amd=8)) == ("amd", devices)


@pytest.mark.parametrize(("mask", "devices"), [("", ("0", "1")), ("default", ("0", "1")), ("0.1,1.0", ("0.1", "1.0"))])
def test_intels_mask_names_tiles_and_hides_nothing_when_empty(machine, mask, devices):
    assert find_gpus({ZE: mask}, machine(intel=2)) == ("intel", devices)
