"""Runs a batch of a `joblib.Parallel` that has an `initializer`."""

from collections.abc import Callable
from typing import Any

from covey.stored import stored_name

_initialized: set[str] = set()  # The tokens of the calls of `Parallel` whose initializer has run in this worker.


@stored_name
def run_joblib_batch(token: str, initializer: Callable[..., object], args: Any, batch: Callable[[], Any]) -> Any:
    """Return the batch's results. The initializer is called first, unless that was done here for this token."""
    if token not in _initialized:
        initializer(*args)
        _initialized.add(token)
    return batch()
