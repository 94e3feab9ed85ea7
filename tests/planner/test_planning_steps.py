"""Profiles, site selection and clustering, as they show in a plan."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
from flows import job, pegasus, plan_of, write
from support import covey

from covey.model.errors import InputError
from covey.planner.plan_to_submissions import submissions_of

SITES = ["--pilot=local:cores=4,site=a", "--pilot=local:cores=1,site=b"]


def tagged(id, inputs="", output="", **profiles):
    return job(id, inputs, output, profiles={"pegasus": profiles})


def installed(profiles=None, **sites):
    listed = [{"name": site, "pfn": "/bin/true", "profiles": own} for site, own in sites.items()]
    return {"transformations": [{"name": "join", "sites": listed, "profiles": profiles}]}


def test_a_transformation_outranks_a_site_and_that_a_job():
    own = {"pegasus": {"cores": 2, "memory": 100, "gpus": 1}, "dagman": {"RETRY": 3}, "globus": {"maxwalltime": 2}}
    pegasus(
        [job("j", profiles=own | {"condor": {"universe": "vanilla"}}), job("k", profiles={"condor": {"universe": 1}})],
        siteCatalog={"sites": [{"name": "local", "profiles": {"pegasus": {"cores": 3, "memory": "2 GB"}}}]},
        transformationCatalog=installed({"condor": {"request_cpus": 4}}, local={}),
        profiles={"dagman": {"retry": 1}},
    )
    plan = plan_of("flow.yml")
    first, second = (each.template for each in submissions_of(plan))
    assert (first.needs.cores, first.needs.memory, first.needs.gpus) == (4, 2 << 30, 1000)
    assert (first.retries, first.timeout, second.retries) == (3, 120, 1)
    assert plan.notes == ["flow.yml: these have no meaning here, and are ignored: the profile condor.universe"]


def test_properties_name_catalogs_and_give_the_weakest_profiles():
    pegasus([job("j", profiles={"pegasus": {"cores": 2}})])
    write("my/sc.yml", "sites: [{name: local, profiles: {pegasus: {gpus: 1}}}]")
    settings = "# mine\npegasus.mode = development\ndagman.retry = 2\npegasus.cores=3\nenv.Mixed : a b\n"
    write("pegasus.properties", f"{settings}pegasus.catalog.site.file my/sc.yml\npegasus.catalog.replica.file=rc.txt")
    plan = plan_of("flow.yml")
    template = plan.bindings[0].templates["local"]
    assert (template.retries, template.needs.cores, template.needs.gpus) == (2, 2, 1000)
    assert plan.bindings[0].profiles_at("local")["env.Mixed"] == "a b"
    assert not plan.notes


def sites(selector):
    return "".join(site or "-" for site in plan_of("flow.yml", *SITES, f"--select={selector}").sites)


def test_selectors():
    pegasus([tagged(f"j{n}", runtime=10, group="gh"[n // 6]) for n in range(10)])
    assert sites("late") == "-" * 10 and sites("round-robin") == "ab" * 5 and sites("group") == "aaaaaabbbb"
    assert set(sites("random")) == {"a", "b"} and sites("random") == sites("random") != "ab" * 5
    assert sites("heft").count("a") == 8
    write("picks.py", "def odd(task, sites): return sites[1] if int(task.id[1]) % 2 else None\nbad = lambda *_: 'c'")
    assert sites("picks:odd") == "-b" * 5
    for selector, message in ("picks:bad", "gave 'c' for join_j0"), ("hfet", 'mean "heft"'), ("no:f", "cannot import"):
        with pytest.raises(InputError, match=message):
            sites(selector)


@pytest.mark.parametrize("selector", ["late", "random", "round-robin", "group", "heft"])
def test_a_task_goes_only_where_its_program_is_and_it_fits(selector):
    pegasus([job(f"j{n}") for n in range(4)], transformationCatalog=installed(b={}))
    assert sites(selector) == "bbbb"
    pegasus([tagged(f"j{n}", cores=2) for n in range(4)])
    assert set(sites(selector)) <= {"a", "-"}


@pytest.mark.parametrize(
    ("kind", "profiles", "jobs"),
    [
        ("size=2", {}, [[0, 1], [2, 3], [4]]),
        ("number=2", {}, [[0, 1], [2, 3, 4]]),
        ("runtime=5s", {}, [[0, 3], [1, 2], [4]]),
        ("horizontal", {"clusters.size": 3}, [[0, 1, 2], [3, 4]]),
        ("size=2", {"clusters.num": 1}, [[0, 1, 2, 3, 4]]),
        ("runtime", {"clusters.maxruntime": 100}, [[0, 1, 2, 3, 4]]),
    ],
)
def test_tasks_of_one_level_are_joined(kind, profiles, jobs):
    level = [tagged(f"j{n}", "", f"f{n}", runtime=n + 1) for n in range(5)]
    pegasus([*level, job("next", "f0")], transformationCatalog=installed({"pegasus": profiles}, local={}))
    assert plan_of("flow.yml", f"--cluster={kind}").clusters == [*jobs, [5]]


def test_a_label_joins_a_chain_but_cannot_go_around_another_task():
    chain = [tagged("c", "b", "c", label="x"), tagged("b", "a", "b", label="x"), tagged("a", "", "a", label="x")]
    assert plan_of(pegasus(chain), "--cluster=label").clusters == [[2, 1, 0]]
    with pytest.raises(InputError, match=r'label "x" -> join_b -> label "x"'):
        plan_of(pegasus([chain[0], job("b", "a", "b"), chain[2]]), "--cluster=label")


def test_a_picture_that_cannot_be_drawn_is_refused():
    Path("list").write_text("true\n")
    assert ".svg" in covey("plan", "list", "--graph", "g.png", status=2).stderr and not Path("g.png").exists()


def test_the_graph_is_drawn_and_names_stay_text():
    pegasus([job('<a href="x">', "", "f", arguments=[]), job("b", "f")])
    document = json.loads(covey("plan", "flow.yml", "--graph=g.svg", "--json").stdout)
    assert [(row["id"], row["run"]) for row in document["plan"]][:3] == [(1, True), (2, True), (3, True)]
    picture = ElementTree.parse("g.svg")
    assert [each.text for each in picture.findall(".//{*}text")] == ['join_<a href="x">', "join_b"]
    assert len(picture.findall(".//{*}path")) == 1
    covey("plan", "flow.yml", "--graph=g.dot")
    with open("g.dot") as file:
        assert '[label="join_<a href=\\"x\\">"' in (text := file.read()) and "0 -> 1" in text
