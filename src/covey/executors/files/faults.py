"""Why a task that has files has failed."""

from covey.model.tasks import Cause, Failure


class Fault(Exception):
    def __init__(self, cause: Cause, detail: str, returncode: int | None = 1) -> None:
        super().__init__(detail)
        self.failure = Failure(cause, detail.encode(errors="replace").decode()[:1000], returncode)


def quoted(name: bytes) -> str:
    return repr(name.decode(errors="replace"))
