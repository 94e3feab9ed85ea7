import os
import subprocess
from pathlib import Path

from flows import serving, sha256, write
from Pegasus import api
from support import COVEY, covey, lines, tasks_of

# Each site's scratch folder is on its node's own disk.
EAST = "--pilot=ssh:hosts=n1:2,site=east"
WEST = "--pilot=slurm:cores=2,site=west,extra=-wn2"
STEP = """#!/bin/sh
name=$1; shift
[ "$name" = merge ] && { touch "$HERE/merging"; while [ ! -e "$HERE/go" ]; do sleep 0.05; done; }
"$@" && echo "$name $(hostname) $(dirname "$PWD")" >> "$HERE/ran"
"""


def write_workflow(url, data, scratch):
    web, far, *halves, merged, counts = map(api.File, ("web", "far", "web.s", "far.s", "merged", "counts"))
    replicas = api.ReplicaCatalog().add_replica("web", web, url, checksum={"sha256": sha256(data)})
    replicas.add_replica("store", far, f"sftp://n3{scratch}/far").write()
    step = api.Transformation("step", site="local", pfn=write("step", STEP), is_stageable=True)
    api.TransformationCatalog().add_transformations(step).write()
    sites = api.SiteCatalog()
    for name in "east", "west":
        folder = api.Directory(api.Directory.SHARED_SCRATCH, f"{scratch}/{name}")
        sites.add_sites(api.Site(name).add_directories(folder).add_env(HERE=os.getcwd()))
    sites.write()

    def job(name, words, inputs, output):
        new = api.Job(step, _id=name).add_args(name, *words, *inputs).add_inputs(*inputs)
        return new.set_stdout(output, stage_out=output is counts)

    jobs = [job("web", ["sort"], [web], halves[0]), job("far", ["sort"], [far], halves[1])]
    jobs += [job("merge", ["sort", "-m"], halves, merged), job("count", ["uniq", "-c"], [merged], counts)]
    api.Workflow("words").add_jobs(*jobs).write()


def test_a_pegasus_workflow_runs_across_two_sites_and_is_replanned_onto_one(cluster):
    scratch, data = f"/run/scratch/{os.urandom(4).hex()}", b"pear\napple\n"
    cluster.on("n3", "sh", "-c", f"mkdir {scratch}; printf 'fig\\napple\\n' > {scratch}/far")
    with serving("head") as server:
        server.files["/web"], server.faults["/web"] = data, ["corrupt"]
        write_workflow(f"{server.url}/web", data, scratch)
        with subprocess.Popen(
            [*COVEY, "run", "workflow.yml", "--select=round-robin", "--dir=one", EAST, WEST]
        ) as owner:
            cluster.until(lambda: Path("merging").exists() or owner.poll() is not None)
            owner.kill()
        cluster.await_nothing_left()
        assert sorted(lines("ran")) == [f"far n2 {scratch}/west", f"web n1 {scratch}/east"]
        assert len(server.requests) == 2 and "the copy is corrupted" in covey("logs", "--dir=one").stderr

        write("go", "")
        covey("run", "workflow.yml", "--dir=two", WEST)
        assert len(server.requests) == 2
    assert lines("ran")[2:] == [f"merge n2 {scratch}/west", f"count n2 {scratch}/west"]
    assert [row["state"] for row in tasks_of("two")][:4] == ["reused", "reused", "done", "done"]
    assert Path("output/counts").read_text().split() == ["2", "apple", "1", "fig", "1", "pear"]
    left = [cluster.on(node, "find", scratch, "-type", "f").split() for node in ("n1", "n2", "n3")]
    # The first run was killed on n1, which may not have left `merge` the time to remove its own folder.
    left[0] = [path for path in left[0] if "-job-" not in path]
    assert left == [[], [], [f"{scratch}/far"]]


def test_runs_on_two_hosts_do_not_write_one_output_at_once(cluster):
    line = "hostname >> out; touch started; until ls > /dev/null && test -e go; do sleep 0.05; done; hostname >> out"
    write("flow.yaml", f"tasks:\n a: {{run: '{line}', outputs: out}}")

    def run_on(node):
        return subprocess.Popen([*COVEY, "run", "flow.yaml", f"--dir={node}", f"--pilot=ssh:hosts={node}:1"])

    with run_on("n1") as first:
        cluster.until(Path("started").exists)
        with run_on("n2") as second:
            try:
                cluster.until(lambda: b"waiting for another task" in _logs_of("n2"))
            finally:
                write("go", "")
    assert first.returncode == second.returncode == 0 and lines("out") == ["n2", "n2"]


def _logs_of(folder):
    return subprocess.run([*COVEY, "logs", f"--dir={folder}"], capture_output=True).stderr
