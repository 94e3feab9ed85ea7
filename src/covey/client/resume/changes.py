"""Works out why a call has no earlier task although its function has, so that the user can be told."""

from covey.client.resume.call_digests import Kind
from covey.client.resume.history import History, PastSubmission
from covey.files.fingerprints import DIGEST_BYTES
from covey.model.task_spec import Span

_MOST_NAMED = 4


def find_change(history: History, kind: Kind) -> tuple[str, bool] | None:
    """Return what has changed since the last driver, and whether that is only arguments. Return None for a new call.

    A driver that has not changed asks for the earlier tasks in their order. So if it has passed over an earlier call
    that lies beyond all that it has asked for, this call has taken that one's place.
    """
    last_used = history.used.rfind(1)
    passed_over = [each for each in history.by_name.get(kind.name, ()) if each.end - 1 > last_used]
    if not passed_over:
        return None
    if any(each.calls.kind[:DIGEST_BYTES] == kind.digest[:DIGEST_BYTES] for each in passed_over):
        return "its arguments or files", True
    earlier = _parts_of(history, passed_over[-1])
    changed = [name for name in kind.parts | earlier if name and kind.parts.get(name) != earlier.get(name)]
    if len(changed) > _MOST_NAMED:
        changed[_MOST_NAMED - 1 :] = ["more"]
    return " and ".join(changed) or "something that it uses", False


def tasks_of_old_code(history: History, kind: Kind) -> list[Span]:
    """Return the earlier tasks of a function whose own code has been edited, for which no driver will ask again."""
    part = f"the code of {kind.name}"
    if part not in kind.parts or "<" in kind.name:  # Lambdas and local functions may share a name.
        return []
    earlier = history.by_name.get(kind.name, ())
    return [(each.first, each.end) for each in earlier if _parts_of(history, each).get(part) != kind.parts[part]]


def _parts_of(history: History, submission: PastSubmission) -> dict[str, bytes]:
    return history.parts.get(submission.calls.kind[:DIGEST_BYTES], {})
