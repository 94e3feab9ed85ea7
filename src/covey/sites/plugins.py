"""Batch systems that other packages provide, through the entry point `covey.sites`. docs/sites.md has the protocol."""

from collections.abc import Sequence
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from covey.model.errors import InputError, RunError
from covey.model.pilots import Allocation, BatchJobStatus, Host, Options
from covey.sites.hosts import merge_hosts
from covey.sites.scripts import job_script


@cache
def plugin_kinds() -> dict[str, EntryPoint]:
    return {point.name: point for point in entry_points(group="covey.sites")}


class Plugin:
    """Gives a plug-in the face of slurm_compat.py."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        try:
            self._module = plugin_kinds()[kind].load()
            self.keys = tuple(self._module.KEYS)
        except Exception as error:
            raise InputError(f"the plug-in for {kind} cannot be loaded: {error!r}") from error

    def _call(self, verb: str, *arguments: object, problem: type[Exception] = RunError) -> Any:
        try:
            result = getattr(self._module, verb)(*arguments)
            return list(result) if verb in ("jobs", "hosts") else result
        except Exception as error:
            said = getattr(error, "stderr", None) or str(error) or repr(error)  # as CalledProcessError has it
            text = said.decode(errors="replace") if isinstance(said, bytes) else said
            raise problem(f"{self._kind}: {text.strip()}") from error

    def submit(self, options: Options, name: str, words: Sequence[str], log: str, after: str | None) -> str:
        wanted = (*self.keys, "nodes", "cores", "gpus", "memory", "walltime")
        own = {"nodes": 1} | {key: options[key] for key in wanted if key in options}
        script = job_script(options, words, log, login=True)
        return str(self._call("submit", script, name, own, after, problem=InputError))

    def find(self, options: Options, name: str) -> str | None:
        live = (str(id) for id, called, state in self._call("jobs") if called == name and isinstance(state, str))
        return next(live, None)

    def poll(self, ids: Sequence[str]) -> dict[str, BatchJobStatus]:
        known = {
            str(id): BatchJobStatus("running" if state == "running" else "queued")
            if isinstance(state, str)
            else BatchJobStatus("ended", "", state)
            for id, _, state in self._call("jobs")
        }
        return {id: known.get(id, BatchJobStatus("ended", f"{self._kind} no longer knows it")) for id in ids}

    def cancel(self, id: str) -> None:
        self._call("cancel", id)

    def allocation_of(self, options: Options) -> Allocation:
        hosts = merge_hosts([Host(name) for name in self._call("hosts")])
        cores, gpus, memory = map(options.get, ("cores", "gpus", "memory"))
        facts = (("setup", "\n".join(options["setup"])),) if options.get("setup") else ()
        return Allocation(self._kind, tuple(Host(h.name, h.cores or cores, gpus, memory) for h in hosts), facts=facts)
