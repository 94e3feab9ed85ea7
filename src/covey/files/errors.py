"""The exception that fails a task because of its files."""

from covey.model.task_spec import Cause, Failure
from covey.stored import stored_name

LONGEST_DETAIL = 1000
"""Characters in the detail of a failure, which the journal keeps for each attempt."""


@stored_name
class StagingError(Exception):
    """A file operation has failed. The task is to be reported with `failure`, and with no traceback."""

    def __init__(self, cause: Cause, detail: str, returncode: int | None = 1) -> None:
        super().__init__(detail)
        printable = detail.encode(errors="replace").decode()  # A file's name need not be UTF-8.
        self.failure = Failure(cause, printable[:LONGEST_DETAIL], returncode)

    @classmethod
    def of(cls, failure: Failure) -> "StagingError":
        """Return the error that carries this very failure."""
        error = cls(failure.cause, failure.detail)
        error.failure = failure
        return error


def quoted(name: bytes) -> str:
    """Return a file's name as a message shows it."""
    return repr(name.decode(errors="replace"))
