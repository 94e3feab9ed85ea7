"""Actors, services and training across hosts."""

import os
import socket
import time
from pathlib import Path

import numpy as np
import pytest
import redis
from support import status_of, tasks_of

import covey

REDIS = "redis-server --port {port} --requirepass test --appendonly yes --appendfsync always"


def test_tasks_use_redis_and_a_pool_of_actors_through_a_killed_node_and_a_walltime(cluster, monkeypatch):
    class Squarer:
        @covey.batched(size=8)
        def square(self, numbers):
            return [(number**2, socket.gethostname()) for number in numbers]

    def connect(address):
        host, port = address.split(":")
        return redis.Redis(host, int(port), password="test", socket_timeout=3, retry=None)

    def simulate(address, pool, number, gate):
        """Keep calling until the gate opens, and return the hosts that have answered."""
        db = connect(address)
        hosts = set()
        while not hosts or not os.path.exists(gate):
            answers = [call.result() for call in [pool.square(number + each) for each in range(40)]]
            assert [square for square, _ in answers] == [(number + each) ** 2 for each in range(40)]
            hosts.update(host for _, host in answers)
            for host in hosts:
                Path(f"answered-{host}").touch()
            db.hset("squares", number, answers[0][0])
            Path(f"{gate}-{number}-{os.environ['SLURM_JOB_ID']}").touch()
            time.sleep(0.1)
        return hosts

    def submit(numbers, gate):
        return [ens.options(retries=5).submit(simulate, db, pool, number, gate) for number in numbers]

    def serving():
        return [each for each in status_of("run")["services"] if each["state"] == "serving"]

    monkeypatch.setenv("COVEY_LOST_AFTER", "8")
    with covey.Ensemble(dir="run", pilots=["slurm:nodes=4,cores=2,walltime=35s"]) as ens:
        pool = ens.options(retries=5).actor(Squarer, count=3)
        db = ens.service(REDIS)
        first = submit(range(4), "killed")
        cluster.until(lambda: all(list(Path().glob(f"killed-{n}-*")) for n in range(4)))
        cluster.until(lambda: len(list(Path().glob("answered-*"))) > 1)
        nodes = cluster.until(lambda: len(now := serving()) == 4 and [each["node"] for each in now])
        job = cluster.jobs()[0]
        # The first node has the job's script. Of the others, that of Redis is preferred.
        cluster.kill([node for node in nodes if not node.endswith("n1")][-1].rpartition("-")[2])
        cluster.until(lambda: any(each["restarts"] for each in status_of("run")["services"]))
        cluster.up()
        Path("killed").touch()
        assert all(future.result() for future in first)

        second = submit(range(4, 8), "next")
        cluster.until(lambda: [path for path in Path().glob("next-*") if not path.name.endswith(f"-{job}")], 150)
        Path("next").touch()
        assert all(future.result() for future in second + submit(range(8, 40), "next"))
        assert pool.square(3).result()[0] == 9
        assert connect(db.result()).hgetall("squares") == {b"%d" % n: b"%d" % n**2 for n in range(40)}
    assert {task["state"] for task in tasks_of("run")} == {"done"}
    cluster.await_nothing_left()


def test_large_and_shared_values_reach_actors_on_hosts_without_the_run_directory(cluster, unshared):
    class Adder:
        def __init__(self, base):
            self.base = base

        def add(self, array):
            return self.base + array, socket.gethostname()

    def call_all(adders, shared):
        answers = [adder.add(array).result() for adder in adders for array in (shared, 2 * shared)]
        return [(total.mean(), host == socket.gethostname()) for total, host in answers]

    ones = np.ones(300_000)
    with covey.Ensemble(dir="run", pilots=[f"ssh:hosts=n{n},cores=2,site=s{n}" for n in (1, 2)]) as ens:
        shared = ens.put(ones)
        adders = [ens.options(site=site).actor(Adder, shared) for site in ("s1", "s2")]
        means = ens.options(site="s1").submit(call_all, adders, shared).result()
        assert means == [(2, True), (3, True), (2, False), (3, False)]
        assert call_all(adders, ones) == [(2, False), (3, False)] * 2
        unkept = ens.options(site="s1", keep=False).submit(np.negative, ones)
        assert ens.submit(lambda answer: answer[0].any(), adders[1].add(unkept)).result() == np.False_
    cluster.await_nothing_left()


def test_training_on_two_nodes_gives_the_weights_of_one_process(cluster):
    def train():
        import torch
        import torch.distributed as dist

        torch.manual_seed(0)
        xs = torch.randn(64, 4, dtype=torch.float64)
        ys = xs.sin().sum(1, keepdim=True)
        model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)).double()
        if "RANK" in os.environ:
            dist.init_process_group("gloo")
            model = torch.nn.parallel.DistributedDataParallel(model)
            xs, ys = (each[dist.get_rank() :: dist.get_world_size()] for each in (xs, ys))
        for _ in range(50):
            model.zero_grad()
            torch.nn.functional.mse_loss(model(xs), ys).backward()
            with torch.no_grad():
                for weights in model.parameters():
                    weights -= 0.1 * weights.grad
        return socket.gethostname(), torch.nn.utils.parameters_to_vector(model.parameters()).tolist()

    with covey.Ensemble(pilots=["slurm:nodes=2,cores=1,walltime=5m"]) as ens:
        gang = ens.options(ranks=2, mpi="none").submit(train)
        _, alone = train()
        (one_host, one), (other_host, other) = gang.result()
    assert one_host != other_host and one == other == pytest.approx(alone, abs=1e-12)
