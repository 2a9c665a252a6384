"""The blocks of `--pipe` as a bag's values."""

import contextlib
import functools
import io
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from bagflow.planning.piping.shapes import block_shape
from bagflow.planning.piping.splitting import BlockShape, Read, Splitter
from bagflow.planning.sources import Row, Source
from bagflow.planning.values import Values
from bagflow_common.errors import BadInput
from bagflow_common.templates.fields import refuse_foreign_placeholders
from bagflow_proto.v1.bag_pb2 import Command

_OWN_OPTIONS = {"block": "--block", "recstart": "--recstart", "recend": "--recend", "max_lines": "-L"}
_NO_VALUES = "a task gets no values; give a file with < FILE"
_CLASHES = {
    "once": "--once: each block makes a task",
    "ranks": "--ranks: a block goes to one process",
    "null": "-0: for records that end with NUL, write --recend '\\0'",
    "range": f"--range: {_NO_VALUES}",
    "csv": f"--csv: {_NO_VALUES}",
    "arg_file": f"-a: {_NO_VALUES}",
    "colsep": "--colsep: a task gets no values; leave it out",
    "link": "--link: a task gets no values; leave it out",
    "plus": "--plus: a task gets no values; leave it out",
    "replace": "-I: a task gets no values; leave it out",
    "multiple": "-m: use -N or --block",
    "context_replace": "-X: use -N or --block",
    "xargs": "--xargs: use -N or --block",
}
_VALUE_PLACEHOLDER = re.compile(rb"(?<![{$])\{(?:-?[0-9]+)?(?:\.|/|//|/\.)?\}")


class Blocks(Values):
    """Rows without values. While one of them is the latest, `take` gives its block."""

    def __init__(self, words: Sequence[bytes], source: object, shape: BlockShape) -> None:
        super().__init__([Source([], None, self._rows)])
        self.command = Command(words=words, is_piped=True)
        self._source = source
        self._shape = shape
        self._latest = b""

    def take(self) -> bytes:
        block, self._latest = self._latest, b""
        return block

    def _rows(self) -> Iterator[Row]:
        try:
            with contextlib.ExitStack() as stack:
                for self._latest in Splitter(_reader_of(self._source, stack), self._shape):  # noqa: B020
                    yield ()
        except OSError as error:
            raise BadInput(f"cannot read the input of --pipe: {error}") from None


def blocks_for(words: Sequence[bytes], values: object, options: Mapping[str, Any]) -> Blocks | None:
    """None without `pipe`. Raises BadInput for options that do not go with it, or that need it."""
    source = options.get("pipe")
    if source is None or source is False:
        for key, option in _OWN_OPTIONS.items():
            if options.get(key) is not None:
                advice = "; to give a task several values, use -N" * (option == "-L")
                raise BadInput(f"{option} says how --pipe cuts its input, so it needs --pipe{advice}")
        return None
    if not words:
        raise BadInput("--pipe needs a command, which gets each block as its standard input")
    if values is not None:
        raise BadInput("pipe makes a task of each block of its input, so it cannot go with values")
    if clash := next((why for key, why in _CLASHES.items() if options.get(key)), None):
        raise BadInput(f"--pipe cannot go with {clash}")
    if any("%" in str(options.get(key)) for key in ("halt", "max_fails")):
        raise BadInput("--pipe cannot tell how many tasks there will be, so give --halt or --max-fails a number")
    if match := _VALUE_PLACEHOLDER.search(b" ".join(words)):
        text = match[0].decode()
        raise BadInput(f"with --pipe a task has no value for {text}; leave it out, or write {{{text}}} for the text")
    refuse_foreign_placeholders(words, Command(columns=["1"]))
    return Blocks(words, source, block_shape(options))


def _reader_of(source: object, stack: contextlib.ExitStack) -> Read:
    if source is True:
        # A buffered reader that a thread is blocked in would keep the interpreter from exiting.
        return functools.partial(os.read, 0)
    if isinstance(source, os.PathLike):
        source = stack.enter_context(open(source, "rb"))  # noqa: SIM115
    elif isinstance(source, bytes | bytearray | memoryview):
        source = io.BytesIO(source)
    if isinstance(source, io.BufferedIOBase):
        return source.read1
    if isinstance(source, str | io.TextIOBase) or not isinstance(source, Iterable):
        raise BadInput("pipe is True for standard input, a pathlib.Path, a binary file, bytes or an iterable of bytes")
    chunks = iter(functools.partial(source.read, io.DEFAULT_BUFFER_SIZE), b"") if hasattr(source, "read") else source
    return _ChunkReader(iter(chunks)).read


class _ChunkReader:
    """Reads from an iterator of bytes."""

    def __init__(self, chunks: Iterator[object]) -> None:
        self._chunks = chunks
        self._current = io.BytesIO()

    def read(self, most_bytes: int) -> bytes:
        if data := self._current.read(most_bytes):
            return data
        for chunk in self._chunks:
            if not isinstance(chunk, bytes | bytearray | memoryview):
                raise BadInput(f"the input of pipe must give bytes, not {type(chunk).__name__}")
            self._current = io.BytesIO(chunk)
            if data := self._current.read(most_bytes):
                return data
        return b""
