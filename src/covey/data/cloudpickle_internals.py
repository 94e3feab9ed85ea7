"""The private names of cloudpickle that covey relies on. tests/client/test_private_names.py checks each."""

from types import CodeType, ModuleType

from cloudpickle import cloudpickle


def global_names(code: CodeType) -> set[str]:
    """Return the names of the globals that some code reads or writes, with those of the functions nested in it."""
    return set(cloudpickle._extract_code_globals(code))


def is_pickled_by_name(definition: object) -> bool:
    """Return whether another process is to import a module, a class or a function, which may be a cached one."""
    if isinstance(definition, ModuleType):
        return bool(cloudpickle._should_pickle_by_reference(definition))
    found = cloudpickle._lookup_module_and_qualname(definition)
    return found is not None and not cloudpickle._is_registered_pickle_by_value(found[0])
