"""Says what counts in the fingerprint of an array, a tensor, a model or a data frame.

Their pickles hold accidents: memory addresses, the padding between fields, how columns are grouped, and timings.
No library is imported here, since a value's class is known by its name.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

Essence = Callable[[Any], tuple[object, ...]]
"""Returns the parts of a value that count, each of which is fingerprinted in turn."""


@lru_cache(1024)
def essence_for(kind: type) -> Essence | None:
    """Return the function that gives what counts of a value of this class, or None if all of its pickle counts."""
    names = [(str(base.__module__).partition(".")[0], base.__name__) for base in kind.__mro__]
    if names[0] in (("numpy", "ndarray"), ("numpy", "memmap")):  # Other subclasses have more, such as a mask.
        return _array
    return next((_ESSENCES[name] for name in names if name in _ESSENCES), None)


def _array(array: Any) -> tuple[object, ...]:
    dtype = array.dtype
    if dtype.names:  # The bytes between fields are never set.
        return array.shape, [(name, array[name]) for name in dtype.names]
    if dtype.hasobject:
        return str(dtype), array.shape, array.ravel().tolist()
    if dtype.char in "gG":  # An extended float has unused bytes.
        array = array.astype(str)
    return dtype.str, array.shape, array.ravel().view("u1").data if array.nbytes else b""


def _masked_array(array: Any) -> tuple[object, ...]:
    import numpy

    return numpy.ma.getmaskarray(array), numpy.asarray(array.compressed()), array.fill_value


def _tensor(tensor: Any) -> tuple[object, ...]:
    import ctypes

    head = str(tensor.dtype), str(tensor.layout), tensor.device.type, tensor.requires_grad, vars(tensor).copy()
    tensor = tensor.detach()
    if tensor.is_nested:
        return head, tensor.unbind()
    if tensor.is_meta:
        return head, tuple(tensor.shape)
    if tensor.is_quantized:
        return head, tensor.int_repr(), tensor.dequantize()
    if str(tensor.layout) != "torch.strided":
        sparse = tensor.to_sparse_coo().coalesce()
        return head, tuple(tensor.shape), sparse.indices(), sparse.values()
    dense = tensor.cpu().resolve_conj().resolve_neg().contiguous()
    memory: Any = (ctypes.c_char * dense.nbytes).from_address(dense.data_ptr())
    memory.owner = dense  # The tensor must live as long as this view of it.
    return head, tuple(tensor.shape), memoryview(memory) if dense.nbytes else b""


def _torch_module(module: Any) -> tuple[object, ...]:
    """Hooks are kept under numbers from a counter of the whole process, so only their order counts."""
    state = dict(module.__getstate__())
    for name, value in state.items():
        if name.startswith("_") and "_hooks" in name and isinstance(value, dict):
            state[name] = list(value.values())
    return (sorted(state.items()),)


def _frame(frame: Any) -> tuple[object, ...]:
    columns = [_column(column) for _, column in frame.items()]
    return frame.columns, frame.index, columns, _annotations(frame)


def _series(series: Any) -> tuple[object, ...]:
    return series.index, _column(series), _annotations(series)


def _annotations(frame: Any) -> dict[str, object]:
    """Return what a data frame or a series has besides its cells. A subclass lists its own in `_metadata`."""
    return {name: getattr(frame, name, None) for name in ("attrs", *frame._metadata)}


def _index(index: Any) -> tuple[object, ...]:
    levels = [_column(index.get_level_values(level)) for level in range(index.nlevels)]
    return list(index.names), getattr(index, "freqstr", None), levels


def _column(column: Any) -> tuple[object, ...]:
    dtype = column.dtype
    if type(dtype).__module__.startswith("numpy"):
        return _array(column.to_numpy())
    values = column.array
    if dtype.name == "category":
        return values.categories, values.ordered, _array(values.codes)
    if hasattr(values, "asi8"):  # These are times.
        return str(dtype), _array(values.asi8)
    missing = values.isna()  # Whatever lies under a missing value does not count.
    return str(dtype), missing, values[~missing].tolist()


def _estimator(estimator: Any) -> tuple[object, ...]:
    """A model without a seed may keep NumPy's global generator, and a search keeps how long each fit took."""
    state = dict(estimator.__getstate__())
    if state.get("random_state", 0) is None:
        state = {name: value for name, value in state.items() if type(value).__name__ != "RandomState"}
    state.pop("refit_time_", None)
    if results := state.get("cv_results_"):
        state["cv_results_"] = {name: column for name, column in results.items() if not name.endswith("_time")}
    return (sorted(state.items()),)


def _neighbour_tree(tree: Any) -> tuple[object, ...]:
    """A tree of neighbours also counts the queries that it has answered."""
    return tuple(part for part in tree.__getstate__() if not isinstance(part, int))


def _compiled_function(function: Any) -> tuple[object, ...]:
    """Numba gives a function a random id, and lists the types for which it happens to have been compiled."""
    return function.py_func, function.targetoptions, function.locals


_ESSENCES: dict[tuple[str, str], Essence] = {
    ("numpy", "MaskedArray"): _masked_array,
    ("torch", "Tensor"): _tensor,
    ("torch", "Module"): _torch_module,
    ("numba", "CPUDispatcher"): _compiled_function,
    ("pandas", "DataFrame"): _frame,
    ("pandas", "Series"): _series,
    ("pandas", "Index"): _index,
    ("sklearn", "BaseEstimator"): _estimator,
    ("sklearn", "KDTree"): _neighbour_tree,
    ("sklearn", "BallTree"): _neighbour_tree,
}
"""By the package and the name of a class. Subclasses are treated alike."""
