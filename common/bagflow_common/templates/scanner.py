"""Tells how a shell would quote each hole in a line. A hole marks a placeholder with NUL, which no line can hold."""

import re
from dataclasses import dataclass, field
from enum import Enum, auto

from bagflow_common.errors import BadInput

HOLE = "\0"
_MAX_NESTING = 50  # Far above what people write, and within Python's recursion limit.
_WORD_ENDS = " \t\n;&|()<>"
_OPERATOR = re.compile(r"<<<|<<-?|[<>]&|&>>?|>[>|]|;;&?|;&|&&|\|\||\|&|[;&|()<>\n]")
_PARAMETER = re.compile(r"[#!]?(?:\w+|[-@*#?$!])?", re.ASCII)
_SUBSCRIPTED = re.compile(r"\w*\[", re.ASCII)
_ASSIGNMENT = re.compile(r"\w+(\[.*\])?\+?=", re.ASCII | re.DOTALL)
_SUBSCRIPT_END = re.compile(r"[^\n]{0,200}?\]\+?=")
_SEQUENCE = re.compile(r"\{(?=[^{}]*\0)[-\d\0]+(\.\.[-\d\0]+){1,2}\}")
_DELIMITER = re.compile(r"""[ \t]*((?:'[^']*'|"[^"]*"|\\.|[^\s;&|()<>'"\\])*)""", re.DOTALL | re.ASCII)
_COMPARISONS = ("-eq", "-ne", "-lt", "-le", "-gt", "-ge")
_BEFORE_A_COMMAND = ("if", "then", "elif", "else", "while", "until", "do", "{", "!", "time", "command", "builtin")
_DECLARATIONS = ("declare", "typeset", "local")


class Quoting(Enum):
    """The kind of quotes around a hole."""

    BARE = auto()
    DOUBLE = auto()  # also a here-document
    SINGLE = auto()
    ANSI = auto()  # $'...'
    COMMENT = auto()


@dataclass(slots=True)
class Hole:
    """How the shell will read one place where a value goes."""

    quoting: Quoting
    level: int  # how many command substitutions enclose it
    nested: bool  # in backticks, a here-document or ${...}, where escapes follow other rules
    lead: str  # a `$` or backslash right before it, which would act on whatever fills it
    numeric: bool = False  # bash evaluates it as arithmetic, and that can run commands


@dataclass(slots=True)
class _Command:
    """What is known of the command being read."""

    words: list[str] = field(default_factory=list)
    holes_of_last_word: list[Hole] = field(default_factory=list)
    in_test: bool = False  # between [[ and ]]
    after: str = ""  # the operator right before the next word


def scan(line: str) -> list[Hole]:
    holes: list[Hole] = []
    _Scanner(line, holes).commands(closed=False)
    return holes


class _Scanner:
    """Reads a line as bash would, and notes each hole that it passes."""

    def __init__(self, text: str, holes: list[Hole], depth: int = 0, level: int = 0, nested: bool = False) -> None:
        self._text = text
        self._at = 0
        self._holes = holes
        self._depth = depth
        self._level = level
        self._nested = nested

    def commands(self, *, closed: bool) -> None:
        """Read to the end, or past the parenthesis that closes a substitution."""
        text, command, parentheses, cases = self._text, _Command(), 0, list[int]()
        documents: list[tuple[str, bool]] = []
        while self._at < len(text):
            if self._take(" ") or self._take("\t") or self._take("\\\n"):
                continue
            if text[self._at] == "#":
                self._comment()
            elif not command.in_test and self._take("(("):
                self._arithmetic("(", ")", 2)
            elif match := _OPERATOR.match(text, self._at):
                self._at, operator = match.end(), match[0]
                if operator in ("<<", "<<-"):
                    documents.append((self._delimiter(), operator == "<<-"))
                elif operator == "\n":
                    while documents:
                        self._document(*documents.pop(0))
                elif operator == "(":
                    parentheses += 1
                elif operator == ")" and not (cases and cases[-1] == parentheses):
                    if closed and not parentheses:
                        return
                    parentheses -= 1
                if not command.in_test and "<" not in operator and ">" not in operator:
                    command = _Command()
                command.after = operator
            else:
                word = self._word(command)
                if command.words == ["case"]:
                    cases.append(parentheses)
                elif word == "esac" and cases and command.words[:1] in (["esac"], ["case"]):
                    cases.pop()
        if closed:
            raise _unclosed("$(")

    def _word(self, command: _Command) -> str:
        text, start, first = self._text, self._at, len(self._holes)
        if (match := _SUBSCRIPTED.match(text, start)) and self._assigns_element(match, command):
            self._at = match.end()
            self._arithmetic("[", "]", 1)
        while self._at < len(text) and text[self._at] not in _WORD_ENDS:
            if sequence := _SEQUENCE.match(text, self._at):  # {1..N} is expanded before variables are
                self._at = sequence.end()
                self._holes += [
                    Hole(Quoting.BARE, self._level, self._nested, "", True) for _ in sequence[0].split(HOLE)[1:]
                ]
            else:
                self._piece(Quoting.BARE)
        word, holes, words = text[start : self._at], self._holes[first:], command.words
        if command.in_test and word in _COMPARISONS:
            self._mark_numeric(command.holes_of_last_word)
        if command.after == ">&" or _evaluates_next_word(command):
            self._mark_numeric(holes)
        command.in_test = word != "]]" and (command.in_test or (word == "[[" and not words))
        command.holes_of_last_word, command.after = holes, ""
        if words or not (word in _BEFORE_A_COMMAND or _ASSIGNMENT.match(word)):
            words.append(word)
        return word

    def _assigns_element(self, match: re.Match[str], command: _Command) -> bool:
        """Whether a word starts like `name[index]=`, or like `[index]=` in an array's parentheses."""
        if command.in_test or (match[0] == "[" and self._text[match.end() : match.end() + 1] in (" ", "[")):
            return False
        return _SUBSCRIPT_END.match(self._text, match.end()) is not None and (
            not command.words or command.words[0] in _DECLARATIONS or command.words[0].startswith("[")
        )

    def _piece(self, quoting: Quoting, *, quotes: bool = True) -> None:
        """Read one character, or the whole construct that it opens."""
        character = self._text[self._at]
        self._at += 1
        if character == HOLE:
            self._hole(quoting)
        elif character in "\\$" and self._take(HOLE):
            self._hole(quoting, character)
        elif character == "\\":
            self._at += 1
        elif character == "$":
            self._dollar(quoting, quotes)
        elif character == "`":
            self._backticks(in_quotes=quoting is Quoting.DOUBLE)
        elif quoting is Quoting.BARE and character == '"':
            while not self._closes('"'):
                self._piece(Quoting.DOUBLE, quotes=False)
        elif quotes and character == "'":
            self._single_quotes(Quoting.SINGLE)

    def _single_quotes(self, quoting: Quoting) -> None:
        while not self._closes("'"):
            escaped = quoting is Quoting.ANSI and self._take("\\")
            if self._take(HOLE):
                self._hole(quoting, "\\" * escaped)
            else:
                self._at += 1

    def _dollar(self, quoting: Quoting, quotes: bool) -> None:
        self._enter()
        if self._take("(("):
            self._arithmetic("(", ")", 2)
        elif self._take("["):
            self._arithmetic("[", "]", 1)
        elif self._take("("):
            self._level += 1
            self.commands(closed=True)
            self._level -= 1
        elif self._take("{"):
            self._parameter(quotes)
        elif quotes and self._take("'"):
            self._single_quotes(Quoting.ANSI)
        else:
            self._take("$")
        self._depth -= 1

    def _parameter(self, quotes: bool) -> None:
        """Read the rest of ${...}. `quotes` says whether a single quote quotes in the text around it."""
        text, nested, self._nested = self._text, self._nested, True
        match = _PARAMETER.match(text, self._at)
        assert match
        self._at = match.end()
        if self._take("["):
            self._arithmetic("[", "]", 1)
        if text.startswith(HOLE, self._at):
            raise BadInput("a placeholder cannot be part of a variable's name in ${...}")
        first = len(self._holes)
        colon = self._take(":")
        gives_default = text.startswith(("-", "=", "+", "?"), self._at)
        while not self._closes("}", "${"):
            self._piece(Quoting.BARE, quotes=quotes or not gives_default)
        if colon and not gives_default:  # ${name:offset:length}
            self._mark_numeric(self._holes[first:])
        self._nested = nested

    def _arithmetic(self, opener: str, closer: str, unclosed: int) -> None:
        first = len(self._holes)
        while unclosed:
            if self._closes(closer, opener):
                unclosed -= 1
            elif self._take(opener):
                unclosed += 1
            else:
                self._piece(Quoting.BARE)
        self._mark_numeric(self._holes[first:])

    def _backticks(self, *, in_quotes: bool) -> None:
        start = self._at
        while not self._closes("`"):
            self._at += 2 if self._text[self._at] == "\\" else 1
        inside = self._text[start : self._at - 1]
        if "\\" + HOLE in inside or "$" + HOLE in inside:
            raise BadInput("inside backticks, a placeholder cannot follow $ or a backslash; use $(...)")
        self._enter()
        inside = re.sub(r'\\([$`\\"])' if in_quotes else r"\\([$`\\])", r"\1", inside)
        _Scanner(inside, self._holes, self._depth, self._level + 1, nested=True).commands(closed=False)
        self._depth -= 1

    def _comment(self) -> None:
        while self._at < len(self._text) and self._text[self._at] != "\n":
            if self._text[self._at] == HOLE:
                self._hole(Quoting.COMMENT)
            self._at += 1

    def _delimiter(self) -> str:
        match = _DELIMITER.match(self._text, self._at)
        assert match
        self._at = match.end()
        if HOLE in match[1]:
            raise BadInput("a placeholder cannot name the end of a here-document")
        return match[1]

    def _document(self, delimiter: str, strips_tabs: bool) -> None:
        name = re.sub(r"""'([^']*)'|"([^"]*)"|\\(.)""", lambda match: match[match.lastindex or 0], delimiter)
        tabs = "\t*" * strips_tabs
        end = re.compile(f"^{tabs}{re.escape(name)}$", re.MULTILINE).search(self._text, self._at)
        if end is None:
            raise BadInput(f"the command's here-document has no line with only {name} to end it")
        body, self._at = self._text[self._at : end.start()], end.end()
        if name == delimiter:
            scanner = _Scanner(body, self._holes, self._depth, self._level, nested=True)
            while scanner._at < len(body):
                scanner._piece(Quoting.DOUBLE, quotes=False)
        elif HOLE in body:
            raise BadInput(f"a quoted here-document takes no values; write <<{name} in place of <<{delimiter}")

    def _hole(self, quoting: Quoting, lead: str = "") -> None:
        self._holes.append(Hole(quoting, self._level, self._nested, lead))

    def _mark_numeric(self, holes: list[Hole]) -> None:
        for hole in holes:
            hole.numeric |= hole.level == self._level

    def _take(self, expected: str) -> bool:
        found = self._text.startswith(expected, self._at)
        self._at += found * len(expected)
        return found

    def _closes(self, closer: str, opener: str = "") -> bool:
        if self._at >= len(self._text):
            raise _unclosed(opener or closer)
        return self._take(closer)

    def _enter(self) -> None:
        self._depth += 1
        if self._depth > _MAX_NESTING:
            raise BadInput(f"the command nests substitutions more than {_MAX_NESTING} deep")


def _evaluates_next_word(command: _Command) -> bool:
    words = command.words
    if command.in_test:
        return words[-1] in (*_COMPARISONS, "-v")
    if len(words) > 1 and words[0] in _DECLARATIONS:
        return re.fullmatch(r"-\w*i\w*", words[1]) is not None
    return words[:1] == ["let"]


def _unclosed(opener: str) -> BadInput:
    return BadInput(f"the command opens {opener} and never closes it")
