"""Makes a `BatchSystem` of a plug-in module that has `KEYS`, `submit`, `jobs`, `cancel` and `hosts`.

That is the public protocol, which docs/guides/batch-systems.md describes.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import ModuleType

from covey.model.errors import InputError, RunError
from covey.model.pilots import Allocation, BatchJobStatus, Host, Options
from covey.sites.batch_support.job_scripts import job_script
from covey.sites.batch_support.protocol import BatchSystem, JobRequest
from covey.sites.batch_support.ssh_launch import allocation_over_ssh
from covey.sites.spec_parsing.host_lists import merge_hosts
from covey.sites.spec_parsing.keys import SIZE_KEYS, parse_text


class PluginAdapter(BatchSystem):
    """Calls the module's functions, and turns whatever they raise into one of covey's errors."""

    def __init__(self, kind: str, module: ModuleType) -> None:
        super().__init__(kind)
        self._module = module
        self.keys = {**dict.fromkeys(module.KEYS, parse_text), **SIZE_KEYS}

    def submit(self, job: JobRequest) -> str:
        given = {key: job.options[key] for key in (*self.keys, "walltime") if key in job.options}
        script = job_script(job.options, job.argv, job.log, login=True)
        with self._raising(InputError):
            return str(self._module.submit(script, job.name, {"nodes": 1} | given, job.after))

    def status(self, ids: Sequence[str]) -> dict[str, BatchJobStatus]:
        known = {str(id): _status_of(state) for id, _, state in self._jobs()}
        forgotten = BatchJobStatus("ended", f"{self.kind} no longer knows it")
        return {id: known.get(id, forgotten) for id in ids}

    def cancel(self, id: str) -> None:
        with self._raising(RunError):
            self._module.cancel(id)

    def find(self, options: Options, name: str) -> str | None:
        for id, job_name, state in self._jobs():
            if job_name == name and _status_of(state).state != "ended":
                return str(id)
        return None

    def read_allocation(self, env: Mapping[str, str], options: Options) -> Allocation:
        with self._raising(RunError):
            names = list(self._module.hosts())
        # A key of the plug-in's that is called `extra` is not meant for ssh.
        for_ssh = {key: value for key, value in options.items() if key != "extra"}
        return allocation_over_ssh(merge_hosts([Host(name) for name in names]), for_ssh)

    def _jobs(self) -> list[tuple[object, str, str | int]]:
        """Return the id, name and state of each of the user's jobs."""
        with self._raising(RunError):
            return list(self._module.jobs())

    @contextmanager
    def _raising(self, error_type: type[Exception]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # A CalledProcessError has the batch system's own message in `stderr`.
            message = getattr(error, "stderr", None) or str(error) or repr(error)
            if isinstance(message, bytes):
                message = message.decode(errors="replace")
            raise error_type(f"{self.kind}: {message.strip()}") from error


def _status_of(state: str | int) -> BatchJobStatus:
    """Translate a plug-in's state, which is "queued", "running" or an exit code."""
    if not isinstance(state, str):
        return BatchJobStatus("ended", "", state)
    return BatchJobStatus("running" if state == "running" else "queued")
