"""Text for terminals, in which names, values and errors from elsewhere cannot act as control codes."""

import contextlib
import os
import sys
from collections.abc import Sequence


def harmless(text: str) -> str:
    """One line, with escapes in place of control characters and of bytes that are not text."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else _escape(character) for character in text)


def _escape(character: str) -> str:
    if 0xDC80 <= ord(character) <= 0xDCFF:  # how os.fsdecode keeps a stray byte
        return f"\\x{ord(character) - 0xDC00:02x}"
    return character.encode("unicode_escape").decode()


def message(text: str) -> str:
    return "bagflow: " + "\n".join(map(harmless, text.split("\n")))


def say(text: str) -> None:
    """Tell the user something, on standard error."""
    with contextlib.suppress(BrokenPipeError):
        print(message(text), file=sys.stderr, flush=True)


def discard_output() -> None:
    """From now on, also what is already in standard output's buffer."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def listing(items: Sequence[str], *, limit: int = 5, total: int | None = None) -> str:
    """The first few of `total` items, and how many more there are."""
    more = (len(items) if total is None else total) - len(items[:limit])
    return ", ".join(items[:limit]) + f" and {more:,} more" * (more > 0)


def binary_size(size_bytes: int) -> str:
    """As the options take it: 512, 1.5K, 4G."""
    power = min(max(size_bytes.bit_length() - 1, 0) // 10, 5)
    return f"{size_bytes / 1024**power:.1f}".removesuffix(".0") + " KMGTP"[power].strip()
