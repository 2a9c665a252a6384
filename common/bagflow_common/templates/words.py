"""The paths that a task's words and values may name. Nothing here looks at a disk."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bagflow_common.errors import BadInput
from bagflow_common.templates.command import Template
from bagflow_proto.v1.bag_pb2 import BagSpec

_PATH_MAX = 4096
_QUOTED = rb"""'[^']*'|"(?:[^"\\]|\\.)*"|\\."""
_TOKEN = re.compile(rb"""(>[>|]?\s*)?((?:[^\s'"\\;&|<>()`]+|%s)+)""" % _QUOTED, re.DOTALL)
_QUOTING_OR_VARIABLE = re.compile(_QUOTED + rb"|\$\{\w+\}|\$\w+", re.DOTALL)
_IN_DOUBLE_QUOTES = re.compile(rb"""\\["\\$`]|\$\{\w+\}|\$\w+""")
# The options with which tar, rsync, zip, grep, find, ls, diff and the like leave a path out.
_EXCLUDING = re.compile(rb"--?(?:exclude|ignore|hide|skip)[-\w]*|-[a-zA-Z]{0,3}[vxI]|-i?(?:name|path|wholename)")
_IN_USER_HOME = (b"~/", b"$HOME/", b"${HOME}/", b'"$HOME/', b'"${HOME}/', b'"$HOME"/')


class Mention(NamedTuple):
    """A word that may be a path."""

    text: bytes  # absolute, or relative to the bag's directory
    is_only_written: bool
    may_be_excluded: bool  # the word only follows `=`, or an option such as --exclude


class PathWords:
    """Finds the words that may be paths. It guesses generously, since a wrong guess names no file."""

    def __init__(self, spec: BagSpec, user_home: bytes = b"") -> None:
        """`~` stands for `user_home`, by default the submitter's."""
        self._template = Template(spec.command)
        self._user_home = user_home or spec.command.directory.user_home
        self._variables = {name: value for name, _, value in (entry.partition(b"=") for entry in spec.env)}
        self._settings = list(self._variables.values())
        self._variables[b"PWD"] = spec.command.directory.path

    def of_task(self, number: int, values: Sequence[bytes]) -> list[Mention]:
        """The mentions in a task's words and values, each once."""
        return self._find(number, values, ())

    def with_environment(self, number: int, values: Sequence[bytes]) -> list[Mention]:
        """The same, with the values of the `--env` variables."""
        return self._find(number, values, self._settings)

    def _find(self, number: int, values: Sequence[bytes], settings: Sequence[bytes]) -> list[Mention]:
        try:
            if self._template.needs_shell:
                words = list(self._split(self._template.display(values, number, 1)))
            else:
                words = [(word, False) for word in self._template.render(values, number, 1)]
        except BadInput:
            return []
        only_written: dict[bytes, bool] = {}
        plain, previous = set(), b""
        for word, is_written in words:
            only_written[word] = is_written and only_written.get(word, True)
            if b"=" in word:  # as in --ref=PATH and if=PATH
                only_written[word.partition(b"=")[2]] = False
            if not _EXCLUDING.fullmatch(previous):
                plain.add(word)
            previous = word
        plain.update(value for value in values if value not in only_written)
        for text in (*values, *settings):
            only_written.setdefault(text, False)
        return [
            Mention(text, is_written, text not in plain)
            for text, is_written in only_written.items()
            if 0 < len(text) < _PATH_MAX and 0 not in text
        ]

    def _split(self, line: bytes) -> Iterator[tuple[bytes, bool]]:
        for redirection, word in _TOKEN.findall(line):
            start = next((it for it in _IN_USER_HOME if word.startswith(it)), None)
            text = _QUOTING_OR_VARIABLE.sub(self._expand, word)
            if start and self._user_home and b"HOME" not in self._variables:
                text = os.path.join(self._user_home, text.partition(b"/")[2])
            yield text, bool(redirection)

    def _expand(self, match: re.Match[bytes]) -> bytes:
        text = match[0]
        if text.startswith(b"$"):
            return self._variables.get(text.strip(b"${}"), text)
        if text.startswith(b'"'):
            return _IN_DOUBLE_QUOTES.sub(self._expand, text[1:-1])
        return text[1:-1] if text.startswith(b"'") else text[1:]
