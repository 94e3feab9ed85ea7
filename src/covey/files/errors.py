"""Why a task that has files has failed."""

from covey.model.task_spec import Cause, Failure
from covey.stored import stored_name


@stored_name
class StagingError(Exception):
    def __init__(self, cause: Cause, detail: str, returncode: int | None = 1) -> None:
        super().__init__(detail)
        self.failure = Failure(cause, detail.encode(errors="replace").decode()[:1000], returncode)

    @classmethod
    def of(cls, failure: Failure) -> "StagingError":
        fault = cls(failure.cause, failure.detail)
        fault.failure = failure
        return fault


def quoted(name: bytes) -> str:
    return repr(name.decode(errors="replace"))
