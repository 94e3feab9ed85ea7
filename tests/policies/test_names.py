"""These tests check how a name, a class, an object or a function becomes a policy."""

import sys
from pathlib import Path

import pytest

from covey.client.policies import resolve_levels
from covey.model.errors import InputError
from covey.policies import BinPacking, CriticalPath, Longest, Static, Uniform
from covey.policies.lookup import resolve

MODULE = """
from covey.policies import Order

class Aged(Order):
    def __init__(self, rate=1, label=""):
        self.rate, self.label = rate, label

shared = Aged(7)
number = 3
"""


@pytest.fixture
def mine(workdir):
    Path("mine.py").write_text(MODULE)
    yield
    sys.modules.pop("mine", None)


def test_names_take_options():
    assert type(resolve("routing", "Bin_Packing")) is BinPacking
    assert type(resolve("order", CriticalPath)) is CriticalPath
    uniform, longest = resolve("routing", "uniform,pull"), resolve("order", " longest, strict, history=old run")
    assert (type(uniform), uniform.push) == (Uniform, False)
    assert (type(longest), longest.backfill, longest.history) == (Longest, False, "old run")
    assert [len(nodes) for nodes in resolve("routing", "static,a=3,b=1").split(range(8), 2)] == [6, 2]


def test_the_defaults_need_no_policy_runner():
    assert resolve_levels("routing", "adaptive") == resolve_levels("order", ["fifo", "fifo,backfill"]) == []
    assert resolve_levels("routing", "adaptive,pull") and resolve_levels("order", ["fifo", "fifo,strict"])


def test_a_module_in_this_directory_is_found(mine):
    path = sys.path.copy()
    aged, strict = resolve_levels("order", ["mine.py:Aged,rate=0.5,label=x", "mine:shared,strict"])
    assert (aged.rate, aged.label, strict.rate, strict.backfill) == (0.5, "x", 7, False)
    assert sys.modules["mine"].shared.backfill, "the user's own object was changed"
    assert sys.path == path


@pytest.mark.parametrize(
    ("kind", "given", "message"),
    [
        ("order", "longets", 'did you mean "longest"'),
        ("order", "", "unknown order"),
        ("order", "longest,strcit", 'did you mean "strict"'),
        ("order", "longest,rate=2", "unexpected keyword argument 'rate'"),
        ("order", "absent:Aged", 'no module "absent"'),
        ("order", "mine:Ageed", "Aged"),
        ("order", "mine:number", "expected a covey.policies.Order"),
        ("order", "mine:shared,rate=2", "only a class takes options"),
        ("order", Uniform(), "expected a covey.policies.Order"),
        ("order", ["fifo"] * 5, "at most 4 levels"),
        ("routing", Longest, "expected a covey.policies.Routing"),
        ("routing", "static,a=0", "positive share"),
        ("routing", "static,a=many", "many"),
    ],
)
def test_a_wrong_policy_is_explained(mine, kind, given, message):
    with pytest.raises(InputError, match=message):
        resolve_levels(kind, given)


def test_a_module_that_fails_to_load_is_named_with_its_line(workdir):
    Path("faulty.py").write_text("x = 1\nimport not_installed\n")
    with pytest.raises(InputError, match=r"faulty\.py:2: ModuleNotFoundError"):
        resolve_levels("order", "faulty:Aged")


def test_every_tag_gets_a_node_however_small_its_share():
    assert [len(nodes) for nodes in Static({"a": 1, "b": 1000, "c": 1}).split(range(5), 2)] == [1, 3, 1]
