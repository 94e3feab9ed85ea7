"""What the journal keeps of the calls that a driver makes, so that the next driver can be given the same tasks."""

from covey.model.base_struct import Data


class Calls(Data):
    """Describes the calls that the tasks of one submission stand for. Only a driver looks inside.

    Journals store this as an array, so keep the order of fields, and add new ones at the end, with defaults.
    """

    kind: bytes  # A digest of the function, of the options that can change its result, and of what it comes after.
    settings: bytes  # A digest of the options that can only change whether it succeeds, such as `memory`.
    serial: int = 0  # What the first task counts as among the arguments of later calls. The others follow on.
    arguments: bytes = b""  # The digests of the tasks' arguments, end to end. A map over a range has none.
    # Tasks that take the places of earlier ones. Each entry has an offset, a count, and the first earlier id.
    replaced: tuple[tuple[int, int, int], ...] = ()
    outputs: tuple[bytes, ...] = ()  # The absolute paths that the task writes.
    parts: dict[str, bytes] | None = None  # What `kind` is made of, by description. Only its first use has this.
    overwrites: tuple[int, ...] = ()  # Earlier tasks with one of these outputs, for which the driver had not asked.
    late_inputs: tuple[bytes, ...] = ()  # These inputs were yet to be written, by a task that does not list them.
