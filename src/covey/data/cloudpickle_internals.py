"""The private names of cloudpickle that covey relies on. tests/client/test_private_names.py checks each."""

from types import CodeType

from cloudpickle import cloudpickle


def global_names(code: CodeType) -> set[str]:
    """Return the names of the globals that some code reads or writes, with those of the functions nested in it."""
    return set(cloudpickle._extract_code_globals(code))


def is_importable(definition: object) -> bool:
    """Return whether another process could import a function or class by its name, so that it is pickled by name."""
    return cloudpickle._lookup_module_and_qualname(definition) is not None
