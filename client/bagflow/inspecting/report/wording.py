"""Names, values and times, made short enough for a label."""

from collections.abc import Mapping

from bagflow_common.text import harmless

_LABEL_CHARACTERS = 24


def clipped(text: str, characters: int = _LABEL_CHARACTERS) -> str:
    """Names often differ only at the end, so the middle goes."""
    text, half = harmless(text), characters // 2
    return text if len(text) <= characters else f"{text[: half - 1]}…{text[-half:]}"


def values_line(values: Mapping[str, str]) -> str:
    return " ".join(value if column.isdigit() else f"{column}={value}" for column, value in values.items())


def time_unit(seconds: float) -> tuple[str, float]:
    """The unit in which that time reads best, and its length in seconds."""
    for name, unit_s in (("days", 86400.0), ("h", 3600.0), ("min", 60.0)):
        if seconds >= 3 * unit_s:
            return name, unit_s
    return ("s", 1.0) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("µs", 1e-6)


def rounded_time(seconds: float) -> str:
    """To three digits, so that neighbouring ticks differ."""
    name, unit_s = time_unit(seconds)
    return f"{float(f'{seconds / unit_s:.3g}'):g} {name}"
