"""A script that `covey run --batch` carries from job to job."""

import json
from pathlib import Path

from support import covey, lines, tasks_of, write_script


def test_a_script_crosses_a_walltime_on_all_its_nodes_with_nothing_on_the_login_node(cluster):
    write_script("""
        import covey, json, os, time

        def step(number):
            print(number, os.environ["SLURM_JOB_ID"], file=open("starts", "a"), flush=True)
            first_job = open("starts").read().split()[1]
            time.sleep(600 if number == 2 and os.environ["SLURM_JOB_ID"] == first_job else 0)
            return os.urandom(8).hex()

        with covey.Ensemble() as ens:
            hosts = ens.options(nodes=2).command("echo $COVEY_HOSTS").result().stdout.strip().split(",")
            done = ens.restored or []
            for number in range(len(done), 4):
                done.append(ens.submit(step, number).result())
                if number == 0:
                    ens.checkpoint(done)
                print(json.dumps([hosts, done]))
    """)
    covey("run", "script.py", "--dir=run", "--batch=slurm:nodes=2,cores=1,walltime=24s")
    assert not [stray for stray in cluster.strays() if stray.startswith("head")]
    covey("wait", "--dir=run")
    printed = [json.loads(line) for line in covey("logs", "--dir=run").stdout.splitlines() if line.startswith("[")]
    assert [len(done) for _, done in printed] == [1, 2, 2, 3, 4] and printed[1] == printed[2]
    assert len(set(printed[0][0])) == 2
    assert [line.split()[0] for line in lines("starts")] == ["0", "1", "2", "2", "3"]
    assert [task["state"] for task in tasks_of("run")] == ["done"] * 5
    cluster.await_nothing_left()


def test_an_ensemble_inside_a_task_says_that_it_cannot_use_the_other_nodes(cluster):
    Path("inner.py").write_text("import covey; covey.Ensemble(1).shutdown()")
    cluster.sbatch("covey run --dir run --nodes 2 -- python inner.py", "-N2")
    assert "cannot use the other nodes of its task" in covey("logs", "--dir=run").stderr
