"""Carries to a worker what the script has set in Python and its libraries, as a fork would."""

import _locale
import importlib
import pickle
import sys
import warnings
from typing import Any

from bagflow_common.calls.loading.references import WrongMachine

Settings = dict[str, Any]

_NUMPY_DEFAULT_ERRORS = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}
# The locale's other categories come from each machine's own environment.
_LOCALE_CATEGORIES = (_locale.LC_COLLATE, _locale.LC_MONETARY, _locale.LC_NUMERIC, _locale.LC_TIME)


class _ByName(type):
    """Stands for a class of warnings, whose library need not be imported before it warns."""

    def __subclasscheck__(cls, subclass: type) -> bool:
        return any(_full_name(base) == cls.__name__ for base in subclass.__mro__)


def describe() -> Settings:
    from bagflow_common.calls import log_records

    described: Settings = {
        "recursion_limit": sys.getrecursionlimit(),
        "int_max_str_digits": sys.get_int_max_str_digits(),
        "locale": {each: name for each in _LOCALE_CATEGORIES if (name := _locale.setlocale(each)) != "C"},
        "warnings": [(*each[:2], _full_name(each[2]), *each[3:]) for each in warnings.filters],
        "logging": log_records.describe(),
    }
    if decimal := sys.modules.get("decimal"):
        context = decimal.getcontext().copy()
        context.clear_flags()
        described["decimal"] = pickle.dumps(context)
    if (numpy := sys.modules.get("numpy")) and numpy.geterr() != _NUMPY_DEFAULT_ERRORS:
        described["numpy"] = numpy.geterr()
    return described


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
    if "numpy" in described:
        importlib.import_module("numpy").seterr(**described["numpy"])
    if described["logging"]:
        from bagflow_common.calls import log_records

        log_records.adopt(described["logging"], spools)


def warnings_filters(described: Settings) -> list[Any]:
    return [(*each[:2], _ByName(each[2], (Warning,), {}), *each[3:]) for each in described["warnings"]]


def _full_name(category: Any) -> str:
    return category.__name__ if isinstance(category, _ByName) else f"{category.__module__}.{category.__qualname__}"
