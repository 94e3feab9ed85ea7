"""The private names of other projects that covey relies on. A release of theirs that changes one should fail here."""

import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache

from covey.client import python_internals
from covey.data.cloudpickle_internals import global_names, is_pickled_by_name


def test_a_standard_future_goes_through_the_states_that_covey_sets():
    future, cancelled = Future(), Future()
    assert future._state is python_internals.PENDING
    future.set_running_or_notify_cancel()
    assert future._state is python_internals.RUNNING
    future.set_result(1)
    assert future._state is python_internals.FINISHED
    cancelled.cancel()
    cancelled.set_running_or_notify_cancel()
    assert cancelled._state is python_internals.CANCELLED_AND_NOTIFIED


def test_a_standard_future_has_only_the_attributes_that_covey_supplies():
    assert set(vars(Future())) == {"_state", "_result", "_exception", "_condition", "_waiters", "_done_callbacks"}
    assert callable(Future._invoke_callbacks)


def test_the_raw_environment_follows_os_environ(monkeypatch):
    monkeypatch.setenv("CHANGED", "yes")
    assert python_internals.RAW_ENVIRON[b"CHANGED"] == b"yes"
    assert dict(os.environb) == python_internals.RAW_ENVIRON


def test_a_lock_tells_whether_this_thread_holds_it():
    lock = threading.RLock()
    assert not python_internals.is_held_by_this_thread(lock)
    with lock, ThreadPoolExecutor() as threads:
        assert python_internals.is_held_by_this_thread(lock)
        assert not threads.submit(python_internals.is_held_by_this_thread, lock).result()


def test_the_type_of_a_cached_function():
    assert type(lru_cache(abs)) is python_internals.LruCacheWrapper


def test_cloudpickle_finds_the_globals_of_nested_code_but_no_attributes():
    assert global_names((lambda local: lambda: os.sep + local).__code__) == {"os"}


def test_cloudpickle_tells_what_can_be_imported():
    assert is_pickled_by_name(global_names) and is_pickled_by_name(os)
    assert not is_pickled_by_name(lambda: None)


def test_joblib_sizes_the_batches_of_a_back_end():
    from covey.client.joblib_backend import Backend

    backend = Backend(None, None, None)
    backend.parallel = type("Parallel", (), {"verbose": 0})
    first = backend.compute_batch_size()
    backend.batch_completed(first, duration=1e-4)
    assert backend.compute_batch_size() > first
    backend.terminate()
    assert backend.compute_batch_size() == first
