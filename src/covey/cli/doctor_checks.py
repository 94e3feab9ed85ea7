"""The checks of `covey doctor`. They go through a real run, so they fail where a user's tasks would."""

import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, Literal, NamedTuple, TypeVar

from covey.client.ensemble import Ensemble
from covey.client.executor import OptionsExecutor
from covey.executors.mpi.diagnose import WAY_OUT
from covey.model.nodes import Node
from covey.model.task_spec import Needs, Template
from covey.model.units import show_duration, show_size
from covey.sites import doctor_probes as probes
from covey.sites.hosts import compress
from covey.store.run_directory import RunDir
from covey.system import log

T = TypeVar("T")
_PATIENCE = 90.0  # seconds for the nodes to join once the first has, and for each check
_SKEW = 2.0
_ADDRESS = "set COVEY_ADDRESS to an address of this host that the nodes can reach, or use `covey run --batch`"
_PYTHON = "install this Python and covey on the nodes, and name them with the pilot's `python` or `setup`"
_SHARE = "work in a directory that the nodes share, or name one with --dir"
_CAUSES = (
    ("cannot reach", "addresses", _ADDRESS),
    ("the run has Python", "versions", _PYTHON),
    ("speaks protocol", "versions", _PYTHON),
    ("No module named", "versions", _PYTHON),
    ("exit code 127", "versions", _PYTHON),
    *((mark, "directory", _SHARE) for mark in ("cannot read", "cannot see", ": cd: ")),
    ("set-up line failed", "start", "mend that line of the pilot's `setup`"),
    ("ssh: ", "start", "make `ssh HOST true` work without a prompt"),
)


class Finding(NamedTuple):
    verdict: Literal["ok", "note", "FAIL"]
    subject: str
    text: str
    advice: str = ""


class _Failed(Exception):
    pass


class Checkup:
    def __init__(self, ensemble: Ensemble, tell: Callable[[str], None]) -> None:
        self._ensemble, self._run, self._tell = ensemble, RunDir(ensemble.dir), tell
        self._nodes: list[Node] = []

    def findings(self) -> Iterator[Finding]:
        yield from self._start()
        checks = {"directory": self._look, "steps": self._steps, "MPI": self._mpi, "GPUs": self._gpus}
        for subject, check in checks.items() if self._nodes else ():
            try:
                yield from check()
            except _Failed as error:
                yield Finding("FAIL", subject, str(error), WAY_OUT if subject == "MPI" else "")

    def _launchers(self) -> list[Node]:
        return [node for node in self._run.nodes() if node.role == "launcher"]

    def _start(self) -> Iterator[Finding]:
        first, told = self._ensemble.submit(os.getpid), ""
        while not first.done():
            for pilot in self._ensemble.pilots():
                if pilot["state"] == "failed":
                    yield _blame(pilot["detail"])
                    return
                if pilot["state"] == "queued" and pilot["detail"] not in ("", told):
                    self._tell(f"Job {pilot['job']} is waiting: {(told := pilot['detail'])}")
            time.sleep(0.1)
        if error := first.exception():
            yield _blame(str(error))
            return
        deadline = time.monotonic() + _PATIENCE
        while time.monotonic() < deadline and {node.state for node in self._launchers()} & {"starting", "quiet"}:
            time.sleep(0.1)
        self._ensemble.pilots()  # The root has now published all that it knew.
        launchers = self._launchers()
        self._nodes = [node for node in launchers if node.state == "up"]
        if absent := [node.host for node in launchers if node.state != "up"]:
            yield _blame(f"{compress(absent)} did not join\n{self._last_words()}")
        if self._nodes:
            yield Finding("ok", "nodes", _describe(self._nodes))
        if self._nodes and not absent and (root := self._run.live_root()[1]) and root.depot:
            yield Finding("ok", "addresses", f"all nodes have joined; the root listens at {root.address}")

    def _last_words(self) -> str:
        lines: list[str] = []
        for name in ("log", *(f"pilots/{pilot.name}.log" for pilot in self._run.pilots())):
            if os.path.exists(self._run / name):
                with open(self._run / name, errors="replace") as file:
                    lines += dict.fromkeys(file.read().splitlines())
        return "\n".join(list(log.for_users(lines))[-8:])

    def _on(self, node: Node, gpus: int = 0) -> OptionsExecutor:
        needs = Needs(gpus=gpus, spread=True, only=(node.name,))
        return OptionsExecutor(self._ensemble._submitter, Template(needs=needs), (), self._ensemble)

    def _result(self, future: Future[T]) -> T:
        try:
            return future.result(_PATIENCE)
        except TimeoutError:
            self._ensemble.cancel(future)  # type: ignore[arg-type]
            raise _Failed(f"no answer within {_PATIENCE:g} s") from None
        except Exception as error:
            raise _Failed(str(error)) from None

    def _look(self) -> Iterator[Finding]:
        asked = time.time()
        futures = [(node.host, self._on(node).submit(probes.look, self._run.path, os.getcwd())) for node in self._nodes]
        sights = {host: self._result(future) for host, future in futures}
        answered, own = time.time(), probes.version_here()
        if others := {host: sight.version for host, sight in sights.items() if sight.version != own}:
            text = f"this host has {own}, and {compress(others)} {', '.join(sorted(set(others.values())))}"
            yield Finding("note", "versions", text, "that works, but libraries may differ too")
        else:
            yield Finding("ok", "versions", f"{own} everywhere")
        if apart := [host for host, sight in sights.items() if not (sight.sees_run and sight.sees_folder)]:
            advice = "functions, your modules and output travel anyway; declare files as `inputs` and `outputs`"
            yield Finding("note", "directory", f"not shared with {compress(apart)}", advice)
        else:
            yield Finding("ok", "directory", f"all nodes see {os.getcwd()} and the run's files")
        if wrong := [host for host, sight in sights.items() if not asked - _SKEW < sight.time < answered + _SKEW]:
            text = f"the clock of {compress(wrong)} differs from this host's"
            yield Finding("FAIL", "clocks", text, "have them synchronised: walltimes and reports rely on it")

    def _steps(self) -> Iterator[Finding]:
        problem = self._result(self._on(self._nodes[0]).submit(probes.try_steps))
        if problem:
            advice = "serial tasks need no step; for MPI across nodes, ask the site to allow `srun --overlap`"
            yield Finding("FAIL", "steps", problem, advice)
        elif problem is not None:
            yield Finding("ok", "steps", "two ran at once beside the launchers'")

    def _mpi(self) -> Iterator[Finding]:
        from importlib.util import find_spec

        if not find_spec("mpi4py"):
            yield Finding("note", "MPI", "not tried", "for this check, and for MPI functions: pip install mpi4py")
            return
        count, capacity = len(self._nodes), self._nodes[0].capacity
        ranks = count if count > 1 else min(2, capacity.cores if capacity else 1)
        future: Future[Any] = self._ensemble.options(nodes=count, ranks=ranks).submit(probes.gather_hosts)
        library, hosts = self._result(future)[0]
        yield Finding("ok", "MPI", f"{library} made one world of {len(hosts)} on {compress(sorted(set(hosts)))}")

    def _gpus(self) -> Iterator[Finding]:
        kinds = {node.capacity: node for node in reversed(self._nodes) if node.capacity and node.capacity.gpus}
        if not kinds:
            yield Finding("note", "GPUs", "none found", "if you expected some, ask for them with `gpus` or `gres`")
        for node in kinds.values():
            mask, count = self._result(self._on(node).options(gpus=1).submit(probes.see_gpus))
            text = f"a task with gpus=1 on {node.host} has {mask or 'no mask'}"
            if count is None:
                yield Finding("note", "GPUs", text, "no CUDA or HIP driver was found there to confirm it")
            elif count == 1:
                yield Finding("ok", "GPUs", f"{text}, and its driver shows one device")
            else:
                advice = "check that the job was granted its GPUs, and that no set-up line changes the mask"
                yield Finding("FAIL", "GPUs", f"{text}, and its driver shows {count} devices", advice)


def _blame(text: str) -> Finding:
    subject, advice = next((rest for mark, *rest in _CAUSES if mark in text), ("start", ""))
    return Finding("FAIL", subject, text, advice)


def _describe(nodes: list[Node]) -> str:
    kinds: dict[str, list[str]] = {}
    for node in nodes:
        assert node.capacity
        shape = f"cores={node.capacity.cores} gpus={node.capacity.gpus} memory={show_size(node.capacity.memory)}"
        kinds.setdefault(shape, []).append(node.host)
    left = [f"{show_duration(min(ends) - time.time())} left"] if (ends := [n.ends for n in nodes if n.ends]) else []
    return "; ".join([*(f"{compress(hosts)} with {shape}" for shape, hosts in kinds.items()), *left])
