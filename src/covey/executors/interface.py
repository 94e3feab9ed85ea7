"""The protocol that every executor follows: what a launcher may order, and what it is told in return.

An executor is given a `post` function when it is made, and reports through it, never through return values:

- `BatchProgressed` tells which tasks of a slot have ended. The last one for each batch has `then="over"`. It comes
  even if no task could be started, or if the process that ran the batch has died.
- `OutputWritten`, `UsageSampled` and `TaskNoted` come only between a batch's start and that last event.
- No method blocks. `post` may be called before the method returns.
"""

from typing import NamedTuple, Protocol

from covey.core.events import (
    AnswerDataspaceCall,
    ForgetShared,
    KillTask,
    ResourceLease,
    SendSignal,
    StartBatch,
    UpdateListings,
)


class RunningTask(NamedTuple):
    """An attempt that has been running for a moment, and the process that its other processes descend from."""

    id: int
    epoch: int
    lease: ResourceLease
    pid: int  # This is 0 if it shares its process with other tasks.
    cpu_before: float = 0  # The CPU seconds that this process had used for earlier tasks.


class Executor(Protocol):
    """Runs batches of tasks, one batch in each slot."""

    def start(self, order: StartBatch) -> None:
        """Run the batch's tasks one after the other, in a slot that is free."""

    def kill(self, order: KillTask) -> None:
        """End the slot's running task with all that it has started. A slot that it does not know is ignored."""

    def send_signal(self, order: SendSignal) -> None:
        """Send a signal to the slot's running task. A slot that it does not know is ignored."""

    def close(self) -> list[int]:
        """Take no more batches, and return the pids of idle workers, which exit by themselves.

        The caller ends all other processes. It should leave these a moment, so that they flush their files.
        """


class NodeExecutor(Executor, Protocol):
    """Runs every kind of work for one launcher, on this machine or on another."""

    def forget(self, order: ForgetShared) -> None:
        """Have the workers drop shared values that nothing refers to any more."""

    def answer(self, order: AnswerDataspaceCall) -> None:
        """Answer the oldest open call of a copy, which it has posted as `DataspaceCalled`."""

    def update_listings(self, order: UpdateListings) -> None:
        """Let tasks find these actors and services. One that has to wait for them is posted as `CallerWaited`."""
