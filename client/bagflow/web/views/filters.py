"""The page's templates, and the forms in which they show figures and output."""

import re
import time

from markupsafe import Markup, escape

from bagflow.inspecting.records import Status
from bagflow.inspecting.report.templating import environment
from bagflow.inspecting.report.wording import clipped
from bagflow_common.rates import rate_figure
from bagflow_common.text import binary_size, duration, harmless

_COLOUR_CODES = re.compile(r"\x1b\[[0-9;]*[mK]")
_BAR_PARTS = ("succeeded", "failed", "lost", "cancelled", "skipped", "running")
_THINNEST_PERCENT = 0.6  # so that one failure in a million shows


def whole(text: str) -> Markup:
    """Text that is not cut short as other values are."""
    return escape(harmless(text))


def lines(text: str) -> Markup:
    """Text that keeps its line breaks and tabs."""
    return escape("\n".join("\t".join(map(harmless, line.split("\t"))) for line in text.split("\n")))


def output(data: bytes) -> Markup:
    """Much as a terminal leaves it: without colour codes, and with only the last state of a progress bar."""
    text = _COLOUR_CODES.sub("", data.decode(errors="surrogateescape"))
    return lines("\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n")))


def round_trip(rtt_ms: float) -> str:
    return f"{rtt_ms / 1000:.1f} s" if rtt_ms >= 999.5 else f"{rtt_ms:.{1 if rtt_ms < 9.95 else 0}f} ms"


def ago(unix_s: float) -> str:
    age_s = time.time() - unix_s
    for unit, unit_s in (("d", 86400), ("h", 3600), ("min", 60)):
        if age_s >= unit_s:
            return f"{age_s // unit_s:.0f} {unit} ago"
    return "just now"


def bar_parts(status: Status) -> list[tuple[str, str, str]]:
    """The state, left edge and width of each part of a progress bar."""
    counts = {state: count for state in _BAR_PARTS if (count := getattr(status, state))}
    widths = {state: max(_THINNEST_PERCENT, 100 * count / status.total) for state, count in counts.items()}
    scale, left, parts = 100 / max(100.0, sum(widths.values())), 0.0, []
    for state, width in widths.items():
        parts.append((state, f"{left:.2f}%", f"{width * scale:.2f}%"))
        left += width * scale
    return parts


TEMPLATES = environment("bagflow.web")
TEMPLATES.filters.update(
    whole=whole,
    lines=lines,
    output=output,
    ago=ago,
    bar_parts=bar_parts,
    clipped=clipped,
    duration=duration,
    rtt=round_trip,
    rate=rate_figure,
    figure="{:,}".format,
    size=lambda size_bytes: re.sub("([KMGTP]?)$", r" \1B", binary_size(size_bytes), count=1),
    percent_done=lambda bag: f"{100 * (bag.total - bag.pending) // bag.total if bag.total else 0}%",
    date=lambda unix_s: time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(unix_s)),
    sentence=lambda text: text[:1].upper() + text[1:] + "." * (not text.endswith(".")),
)
