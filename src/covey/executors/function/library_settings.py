"""The settings of libraries that scripts change at their top, and that would silently change a task's result if lost.

A client reads those of the libraries that it has loaded. A worker applies each when it loads that library.
"""

import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from covey.system.import_hooks import when_imported

_BACKENDS_WITHOUT_WINDOWS = ("agg", "cairo", "pdf", "pgf", "ps", "svg")


class _Setting(NamedTuple):
    """How to get a library's settings from its module, and how to give them to that module in another process."""

    read: Callable[[Any], Any]
    write: Callable[[Any, Any], object]


def _write_locale(locale: Any, name: str) -> None:
    with suppress(locale.Error):  # This host lacks it, and any program here would get the same.
        locale.setlocale(locale.LC_ALL, name)


def _write_decimal(decimal: Any, context: Any) -> None:
    decimal.setcontext(context)


def _read_numpy(numpy: Any) -> object:
    options = numpy.get_printoptions()
    printing = {name: options[name] for name in ("precision", "threshold", "linewidth", "suppress", "legacy")}
    return numpy.geterr(), printing


def _write_numpy(numpy: Any, settings: Any) -> None:
    errors, printing = settings
    numpy.seterr(**{kind: action for kind, action in errors.items() if action not in ("call", "log")})
    numpy.set_printoptions(**printing)


def _read_matplotlib(matplotlib: Any) -> object:
    original = dict(dict.items(matplotlib.rcParamsOrig))  # Its own methods would choose a back end, and load that.
    changed = {name: value for name, value in dict.items(matplotlib.rcParams) if value != original.get(name)}
    changed.pop("interactive", None)
    if str(changed.get("backend")).lower() not in _BACKENDS_WITHOUT_WINDOWS:
        changed.pop("backend", None)
    return changed


def _write_matplotlib(matplotlib: Any, changed: dict[str, Any]) -> None:
    matplotlib.rcParams.update({name: value for name, value in changed.items() if name in matplotlib.rcParams})


_SETTINGS = {
    "locale": _Setting(lambda locale: locale.setlocale(locale.LC_ALL), _write_locale),
    "decimal": _Setting(lambda decimal: decimal.getcontext(), _write_decimal),
    "socket": _Setting(lambda socket: socket.getdefaulttimeout(), lambda socket, time: socket.setdefaulttimeout(time)),
    "numpy": _Setting(_read_numpy, _write_numpy),
    "torch": _Setting(lambda torch: torch.get_default_dtype(), lambda torch, dtype: torch.set_default_dtype(dtype)),
    "matplotlib": _Setting(_read_matplotlib, _write_matplotlib),
}


def read_library_settings() -> dict[str, bytes]:
    """Return the pickled settings of each library that this process has loaded."""
    settings = {}
    for name, setting in _SETTINGS.items():
        if module := sys.modules.get(name):
            with suppress(Exception):  # It is only half imported, or it is another module of that name.
                settings[name] = pickle.dumps(setting.read(module), 5)
    return settings


def apply_library_settings(settings: dict[str, bytes]) -> None:
    for name, data in settings.items():
        when_imported(name, partial(_apply, _SETTINGS[name], data))


def _apply(setting: _Setting, data: bytes, module: Any) -> None:
    setting.write(module, pickle.loads(data))
