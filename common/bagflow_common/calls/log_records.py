"""Takes what a call logs to the client's handlers.

A record travels as a marked line of JSON in the call's standard error. So it survives a crash, and keeps
its place in that stream. The line also says how much standard output came before it.
"""

import json
import logging
import os
from collections.abc import AsyncIterator
from typing import Any

MARK = "\x1ebagflow-log "

# The level below which all is disabled, and each logger's name, level, propagation and whether it has handlers.
Described = tuple[int, list[tuple[str, int, bool, bool]]]


class _Forwarder(logging.Handler):
    """Stands in a worker for the handlers that one logger has on the client."""

    def __init__(self, logger: logging.Logger, spools: tuple[int, int]) -> None:
        super().__init__()
        self._logger = logger
        self._stdout, self._stderr = spools

    def emit(self, record: logging.LogRecord) -> None:
        # A module that gave a logger a handler on the client has done so here too.
        if self._logger is not logging.root and any(each is not self for each in _real_handlers(self._logger)):
            return
        try:
            self.format(record)  # for `exc_text`
            fields = vars(record) | {"msg": record.getMessage(), "args": None, "exc_info": None}
            line = json.dumps([self._logger.name, fields, os.fstat(self._stdout).st_size], default=str, skipkeys=True)
            os.write(self._stderr, f"{MARK}{line}\n".encode())
        except Exception:
            self.handleError(record)


def describe() -> Described | None:
    """None if a worker would log alike without being told."""
    known = [logging.root, *logging.root.manager.loggerDict.copy().values()]
    loggers = [
        (each.name, each.level, each.propagate, bool(_real_handlers(each)))
        for each in known
        if isinstance(each, logging.Logger) and (each.level or not each.propagate or _real_handlers(each))
    ]
    described = logging.root.manager.disable, loggers
    return None if described == (0, [("root", logging.WARNING, True, False)]) else described


def adopt(described: Described, spools: tuple[int, int]) -> None:
    """`spools` are the descriptors of the worker's standard output and standard error."""
    logging.disable(described[0])
    logging.root.setLevel(logging.NOTSET)
    for name, level, propagates, has_handlers in described[1]:
        logger = logging.getLogger(name)
        logger.setLevel(level)
        logger.propagate = propagates
        if has_handlers and not any(isinstance(each, _Forwarder) for each in logger.handlers):
            logger.addHandler(_Forwarder(logger, spools))


def parse(line: str) -> tuple[str, logging.LogRecord, int]:
    """A logger's name, a record and an offset in standard output, from what follows a mark. Raises ValueError."""
    loaded: Any = json.loads(line)
    if not (isinstance(loaded, list) and [*map(type, loaded)] == [str, dict, int]):
        raise ValueError("not a log record")
    return loaded[0], logging.makeLogRecord(loaded[1]), loaded[2]


def replay(logger: str, record: logging.LogRecord) -> None:
    for handler in logging.getLogger(logger).handlers:
        if record.levelno >= handler.level:
            handler.handle(record)


async def with_records_as_text(stderr: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """For a reader who lacks the client's handlers. Each record gets the form that `logging.basicConfig` gives it."""
    mark, formatter, unfinished = MARK.encode(), logging.Formatter(logging.BASIC_FORMAT), b""
    async for chunk in stderr:
        printed, *marked = (unfinished + chunk).split(mark)
        unfinished = mark + marked.pop() if marked and b"\n" not in marked[-1] else b""
        for part in marked:
            line, _, rest = part.partition(b"\n")
            try:
                printed += formatter.format(parse(line.decode())[1]).encode(errors="replace") + b"\n" + rest
            except ValueError:
                printed += mark + part
        if not unfinished and (start := printed.rfind(mark[:1])) >= 0 and mark.startswith(printed[start:]):
            printed, unfinished = printed[:start], printed[start:]
        yield printed
    yield unfinished


def _real_handlers(logger: logging.Logger) -> list[logging.Handler]:
    return [handler for handler in logger.handlers if not isinstance(handler, logging.NullHandler)]
