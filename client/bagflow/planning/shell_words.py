"""Commands of several words that were written for GNU parallel, which joins them into a line for the shell.

bagflow starts several words as they are. Where no program could be started so, it joins them too. Where both readings
are possible, it refuses: to take the `>` of `mytool '>' {}` for a redirection would overwrite the user's files.
"""

import glob
import os
import re
import shutil
from collections.abc import Iterator, Sequence

from bagflow_common.environment.functions import function_variable
from bagflow_common.errors import BadInput
from bagflow_common.templates.shell import quote
from bagflow_common.units import shorten

# Bash's builtins and keywords that can start a command, and that are no programs.
_BUILTINS = frozenset(
    b"""
    . : ! [[ { alias builtin case cd command declare eval exec exit export for hash if let mapfile pushd read readonly
    set shopt source trap type typeset ulimit umask unset until wait while
    """.split()
)
_ASSIGNMENT = re.compile(rb"[A-Za-z_]\w*\+?=")
_PLAIN_PATH = re.compile(rb"[\w.+-]*/[\w./+-]+")
_SPECIAL = re.compile(rb"""[;&|<>()$`'"\\]|\A~""")
_PERL = re.compile(rb"(?<![${])\{-?\d*=[^\0]{1,500}?=\}")
_OPERATOR = re.compile(rb"\|[|&]?|&&?|;|[12&]?>[>|]?|<|<<<|[12]?>&[12]")
_PLACEHOLDER = rb"\{[^{}\s$]*\}"
_FOR_THE_SHELL = re.compile(
    rb"""\A(?:".*"|'.*')\Z|"%(it)b"|'%(it)b'"""  # quotes that the shell would remove
    rb"|\A(?:[12&]?>>?|<) ?[^\s<>=]+\Z|\A[<>]\("  # a redirection
    rb"|%(it)b[\w./-]* ?(?:[;|]|&&|>(?!\Z))|\A(?:;|&&|\|\|?) ?[a-z]|\s(?:\|\|?|&&)\s|\A[\w./-]+;\Z"  # another command
    rb"|(?<!\\)\$(?:[A-Za-z_({])|`.*`|\A~/"  # an expansion
    rb"|\A--?\w[\w-]* +\S" % {b"it": _PLACEHOLDER},  # options in one word
    re.DOTALL,
)
_GLOB = re.compile(rb"(?:[\w./:@?+-]|%b)*\*(?:[\w./:@?+*-]|%b)*" % (_PLACEHOLDER, _PLACEHOLDER))
_PATTERN_OPTION = re.compile(rb"-i?(?:name|path|wholename|regex)|-printf|--(?:include|exclude|glob|regexp)[-\w]*")
_INTERPRETER = re.compile(rb"(?:ba|da|z|k|c|tc|fi)?sh|python[\d.]*|perl|ruby|node|php|lua|julia|R|Rscript|psql|mysql")
_SCRIPT_OPTION = re.compile(rb"-[a-zA-Z0-9]*[ceEr]|--eval|--command")
_SEPARATOR_OPTION = re.compile(rb"-[dFst]|--(?:delimiters?|field-separator|separator)")
_TAKES_A_SEPARATOR = re.compile(rb"cut|paste|sort|join|column|seq|[gm]?awk")
# Programs whose first operand is a pattern or a script, and their options that take a value.
_TAKES_A_SCRIPT = re.compile(rb"(?:z|bz|xz)?[ef]?grep|rg|sed|[gm]?awk|jq|yq|printf|tr")
_OPTION_WITH_VALUE = re.compile(rb"-[ABCmvF]")


def as_command(words: Sequence[bytes]) -> list[bytes]:
    """The words as they are, or joined into one shell line. Raises BadInput if it is unclear which is meant."""
    if len(words) < 2 or _PERL.search(b" ".join(words)):  # a Perl expression gets a refusal of its own
        return list(words)
    if (_is_function(words[0]) and shutil.which(words[0]) is None) or _is_no_program(words[0]):
        return [b" ".join(words)]
    if (word := next(_words_for_the_shell(words), None)) is not None:
        line = os.fsdecode(quote(b" ".join(words)))
        raise BadInput(
            f"{shorten(word)} would reach {os.fsdecode(words[0])} as it stands, where GNU parallel gives it to a "
            f"shell. For the shell, write the command as one word{f': {line}' if len(line) < 200 else ''}. "
            "To pass it as it stands, add -q"
        )
    return as_arguments(words) if _is_function(words[0]) else list(words)


def as_arguments(words: Sequence[bytes]) -> list[bytes]:
    """Words that stay one argument each, as under -q, even if the first is a function or the only one."""
    if len(words) == 1 and _PLAIN_PATH.fullmatch(words[0]):
        return list(words)  # it means the same as a line, and a task in a private directory must get that program
    if words and (len(words) == 1 or words[0] in _BUILTINS or _is_function(words[0])):
        return [b"bash", b"-c", b'"$@"', b"bash", *words]
    return list(words)


def stray_operator(words: Sequence[bytes]) -> bytes | None:
    """A word such as `|` that is probably not meant for the program."""
    return next(filter(_OPERATOR.fullmatch, _words_for_the_shell(words)), None) if len(words) > 1 else None


def _is_function(word: bytes) -> bool:
    return function_variable(word) in os.environb


def _is_no_program(word: bytes) -> bool:
    if word in _BUILTINS or (word == b"time" and shutil.which(word) is None):
        return True
    if b"/" in word and os.path.lexists(word):
        return False
    bare = re.sub(_PLACEHOLDER, b"_", word)
    if _ASSIGNMENT.match(bare) or _SPECIAL.search(bare):
        return True
    # A path with a space may be a program that only the agents have.
    start, *rest = bare.split() or [b""]
    return bool(rest) and (b"/" not in start or os.path.isfile(start) or rest[0].startswith(b"-"))


def _words_for_the_shell(words: Sequence[bytes]) -> Iterator[bytes]:
    texts = set(_texts(words))
    for index, word in enumerate(words):
        if index in texts:
            # A script in a second pair of quotes was written for a shell to remove them.
            if len(word) > 2 and word.startswith(b"'") and word.endswith(b"'"):
                yield word
        elif index and (_OPERATOR.fullmatch(word) or _FOR_THE_SHELL.search(word) or _is_glob(word)):
            yield word


def _is_glob(word: bytes) -> bool:
    if len(word) > 500 or not _GLOB.fullmatch(word):
        return False
    return re.search(_PLACEHOLDER, word) is not None or next(glob.iglob(word), None) is not None


def _texts(words: Sequence[bytes]) -> Iterator[int]:
    """The places of the words that well-known programs take as a script, a pattern or a separator.

    A shell's sign there is the program's own: under GNU parallel the program would lack that word, and fail.
    """
    program, operands_left = b"", 0
    for index, word in enumerate(words):
        previous, name = words[index - 1] if index else b"", os.path.basename(word)
        if (
            _PATTERN_OPTION.fullmatch(previous)
            or (_INTERPRETER.fullmatch(program) and _SCRIPT_OPTION.fullmatch(previous))
            or (_TAKES_A_SEPARATOR.fullmatch(program) and _SEPARATOR_OPTION.fullmatch(previous))
            or (word == b";" and words[0] == b"find" and not {b"-exec", b"-execdir"}.isdisjoint(words[:index]))
            or (word == b"*" and program == b"expr")
        ):
            yield index
        elif _TAKES_A_SCRIPT.fullmatch(program) and previous == b"-e":
            operands_left = 0
            yield index
        elif operands_left:
            is_option_value = _OPTION_WITH_VALUE.fullmatch(previous) and (word.isdigit() or program.endswith(b"awk"))
            if not (word.startswith(b"-") or is_option_value):
                operands_left -= 1
                yield index
        elif name == b"expr" or any(it.fullmatch(name) for it in (_INTERPRETER, _TAKES_A_SEPARATOR, _TAKES_A_SCRIPT)):
            program = name
            operands_left = bool(_TAKES_A_SCRIPT.fullmatch(name)) + (name == b"tr" and b"-d" not in words)
