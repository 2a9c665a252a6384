"""Text for people, in which names, values and errors from elsewhere cannot act as control codes."""

from collections.abc import Sequence


def harmless(text: str) -> str:
    """One line, with escapes in place of control characters and of bytes that are not text."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else _escape(character) for character in text)


def excerpt(text: str, characters: int = 160) -> str:
    return harmless(text[:characters]) + "..." * (len(text) > characters)


def _escape(character: str) -> str:
    if 0xDC80 <= ord(character) <= 0xDCFF:  # how os.fsdecode keeps a stray byte
        return f"\\x{ord(character) - 0xDC00:02x}"
    return character.encode("unicode_escape").decode()


def listing(items: Sequence[str], *, limit: int = 5, total: int | None = None) -> str:
    """The first few of `total` items, and how many more there are."""
    more = (len(items) if total is None else total) - len(items[:limit])
    return ", ".join(items[:limit]) + f" and {more:,} more" * (more > 0)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def duration(seconds: float) -> str:
    """Two units at most: 12ms, 4.5s, 3m20s, 5h07m, 2d03h."""
    if seconds < 0.9995:
        return f"{1000 * seconds:.{1 if seconds < 0.01 else 0}f}ms"
    if seconds < 59.95:
        return f"{seconds:.1f}".removesuffix(".0") + "s"
    minutes, whole_s = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    return f"{days}d{hours:02}h" if days else f"{hours}h{minutes:02}m" if hours else f"{minutes}m{whole_s:02}s"


def binary_size(size_bytes: int) -> str:
    """As the options take it: 512, 1.5K, 4G."""
    power = min(max(size_bytes.bit_length() - 1, 0) // 10, 5)
    return f"{size_bytes / 1024**power:.1f}".removesuffix(".0") + " KMGTP"[power].strip()
