"""Carries to a worker what the script has set in Python and its libraries, as a fork would."""

import _locale
import contextlib
import functools
import importlib
import os
import pickle
import sys
import warnings
from collections.abc import Callable
from typing import Any

from bagflow_common.calls.loading.imports import after_import
from bagflow_common.calls.loading.references import WrongMachine

Settings = dict[str, Any]

# The locale's other categories come from each machine's own environment, unless the script has set them.
_LOCALE_CATEGORIES = (_locale.LC_COLLATE, _locale.LC_MONETARY, _locale.LC_NUMERIC, _locale.LC_TIME)


def _changed_locale() -> dict[int, str]:
    changed = {each: name for each in _LOCALE_CATEGORIES if (name := _locale.setlocale(each)) != "C"}
    # Python sets this category from the environment as it starts. It decides the encoding of text files.
    at_start = next(filter(None, map(os.environ.get, ("LC_ALL", "LC_CTYPE", "LANG"))), "C")
    if sys.flags.utf8_mode and os.environ.get("LC_ALL"):  # Python may have found that locale missing
        return changed
    if (name := _locale.setlocale(_locale.LC_CTYPE)) != at_start.replace("POSIX", "C"):
        changed[_locale.LC_CTYPE] = name
    return changed


def _changed_pandas_options(pandas: Any) -> dict[str, object]:
    config = sys.modules["pandas._config.config"]
    options = {
        name: each for name, each in config._registered_options.items() if name not in config._deprecated_options
    }
    return {name: value for name, each in options.items() if (value := pandas.get_option(name)) is not each.defval}


def _changed_plot_options(matplotlib: Any) -> dict[str, object]:
    now, default = dict(dict.items(matplotlib.rcParams)), dict(dict.items(matplotlib.rcParamsDefault))
    if str(now["backend"]).lower() not in ("agg", "cairo", "pdf", "pgf", "ps", "svg"):  # the others need a display
        del now["backend"]
    return {name: value for name, value in now.items() if value != default.get(name)}


def _set_jax_options(jax: Any, options: dict[str, object]) -> None:
    for name, value in dict(jax.config.values).items():
        if options.get(name, value) != value:
            jax.config.update(name, options[name])


# Options that only a library's own functions reach: the module, how to get the option, and how to set it.
_OPTIONS: list[tuple[str, Callable[[Any], object], Callable[[Any, Any], object]]] = [
    ("csv", lambda csv: csv.field_size_limit(), lambda csv, limit: csv.field_size_limit(limit)),
    ("socket", lambda socket: socket.getdefaulttimeout(), lambda socket, seconds: socket.setdefaulttimeout(seconds)),
    ("numpy", lambda numpy: numpy.geterr(), lambda numpy, errors: numpy.seterr(**errors)),
    ("numpy", lambda numpy: numpy.get_printoptions(), lambda numpy, options: numpy.set_printoptions(**options)),
    ("pandas", _changed_pandas_options, lambda pandas, options: [pandas.set_option(*each) for each in options.items()]),
    ("matplotlib", _changed_plot_options, lambda matplotlib, options: matplotlib.rcParams.update(options)),
    ("sklearn", lambda sklearn: sklearn.get_config(), lambda sklearn, options: sklearn.set_config(**options)),
    ("torch", lambda torch: torch.get_default_dtype(), lambda torch, dtype: torch.set_default_dtype(dtype)),
    ("torch", lambda torch: torch.is_grad_enabled(), lambda torch, is_enabled: torch.set_grad_enabled(is_enabled)),
    ("jax", lambda jax: dict(jax.config.values), _set_jax_options),
]


class _ByName(type):
    """Stands for a class of warnings, whose library need not be imported before it warns."""

    def __subclasscheck__(cls, subclass: type) -> bool:
        return any(_full_name(base) == cls.__name__ for base in subclass.__mro__)


def describe() -> Settings:
    import cloudpickle

    from bagflow_common.calls import log_records

    described: Settings = {
        "recursion_limit": sys.getrecursionlimit(),
        "int_max_str_digits": sys.get_int_max_str_digits(),
        "locale": _changed_locale(),
        "warnings": describe_warnings(),
        "logging": log_records.describe(),
    }
    if decimal := sys.modules.get("decimal"):
        context = decimal.getcontext().copy()
        context.clear_flags()
        described["decimal"] = pickle.dumps(context)
    described["options"] = options = {}
    for position, (name, get, _) in enumerate(_OPTIONS):
        if module := sys.modules.get(name):
            with contextlib.suppress(AttributeError, KeyError):  # it is being imported, or is the user's namesake
                options[position] = cloudpickle.dumps(get(module))
    return described


def describe_warnings() -> list[tuple[Any, ...]]:
    return [(*each[:2], _full_name(each[2]), *each[3:]) for each in warnings.filters]


def adopt(described: Settings, spools: tuple[int, int]) -> None:
    """All but the warnings filters. Raises ImportError or WrongMachine."""
    sys.setrecursionlimit(described["recursion_limit"])
    sys.set_int_max_str_digits(described["int_max_str_digits"])
    for category, name in described["locale"].items():
        try:
            _locale.setlocale(category, name)
        except _locale.Error:  # type: ignore[attr-defined]
            raise WrongMachine(f"the script's locale {name} is not installed") from None
    if "decimal" in described:
        importlib.import_module("decimal").setcontext(pickle.loads(described["decimal"]))
    for position, pickled in described["options"].items():
        after_import(_OPTIONS[position][0], functools.partial(_set_option, position, pickled))
    if described["logging"]:
        from bagflow_common.calls import log_records

        log_records.adopt(described["logging"], spools)


def warnings_filters(described: Settings) -> list[Any]:
    return [(*each[:2], _ByName(each[2], (Warning,), {}), *each[3:]) for each in described["warnings"]]


def library_options(described: Settings) -> dict[str, list[object]]:
    """On the client. The values of each imported library's options."""
    options: dict[str, list[object]] = {}
    for position, pickled in described["options"].items():
        options.setdefault(_OPTIONS[position][0], []).append(pickle.loads(pickled))
    return options


def _set_option(position: int, pickled: bytes, module: Any) -> None:
    _OPTIONS[position][2](module, pickle.loads(pickled))


def _full_name(category: Any) -> str:
    return category.__name__ if isinstance(category, _ByName) else f"{category.__module__}.{category.__qualname__}"
