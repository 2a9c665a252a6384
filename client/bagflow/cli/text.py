"""Text for terminals, in which names, values and errors from elsewhere cannot act as control codes."""

import contextlib
import sys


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
