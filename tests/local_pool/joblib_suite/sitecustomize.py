"""Gives joblib a back end called "covey" in every process of its test suite, the scripts that it starts included."""

import os

from covey.system.import_hooks import when_imported


def register(parallel):
    import covey

    ensembles = {}  # By pid, since a forked process must have its own.

    def make_backend(nesting_level=None, **options):
        if os.getpid() not in ensembles:
            ensembles[os.getpid()] = covey.connect(os.environ["RUN_FOR_JOBLIB"])
        backend = ensembles[os.getpid()].joblib()
        backend.nesting_level = nesting_level
        backend.backend_kwargs = options
        return backend

    # `register_parallel_backend` would add it to every list of back ends, and each test is to run only once.
    class Backends(dict):
        def __missing__(self, name):
            return {"covey": make_backend}[name]

        def __contains__(self, name):
            return name == "covey" or super().__contains__(name)

    parallel.BACKENDS = Backends(parallel.BACKENDS)


when_imported("joblib.parallel", register)
