"""What a shell line needs: no shell at all, or a watch on its pipelines."""

import os
import re
from collections.abc import Iterator, Mapping

from bagflow_agent.execution.launching.messages import PipelineWatch, Redirection
from bagflow_common.environment.functions import function_variable

# Bash's builtins and keywords, which come before any program of the same name.
SHELL_WORDS = frozenset(
    b"""
    . : [ alias bg bind break builtin caller cd command compgen complete compopt continue declare dirs disown echo
    enable eval exec exit export false fc fg getopts hash help history jobs kill let local logout mapfile popd printf
    pushd pwd read readarray readonly return set shift shopt source suspend test times trap true type typeset ulimit
    umask unalias unset wait ! [[ ]] case coproc do done elif else esac fi for function if in select then time until
    while { }
    """.split()
)

_PIECE = rb"""[\w@%+=:,./\x80-\xff-]++|'[^']*+'|"(?:[^"$`\\]|\\["$`\\])*+"|\\[^\n]"""
_WORD = re.compile(rb"(?:%b)++" % _PIECE)
_PLAIN_LINE = re.compile(rb"(?:%b|[ \t]++)++\n*+" % _PIECE)
_REPLACING, _APPENDING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC, os.O_WRONLY | os.O_CREAT | os.O_APPEND
_OPERATORS = {b"<": (0, os.O_RDONLY), b">": (1, _REPLACING), b">>": (1, _APPENDING)}
_OPERATORS |= {b"2>": (2, _REPLACING), b"2>>": (2, _APPENDING)}
# A redirection must follow a space, since digits right before the operator would be its descriptor.
_REDIRECTION = re.compile(rb"[ \t]++(?:2>&1|(<|2?>>?)[ \t]*+((?:%b)++)(?![<>]))" % _PIECE)
_REDIRECTED_LINE = re.compile(rb"((?:[ \t]*+(?:%b)++(?![<>]))++)((?:%b)++)[ \t]*+\n*+" % (_PIECE, _REDIRECTION.pattern))
_QUOTED = re.compile(rb"""'([^']*+)'|"((?:[^"\\]|\\.)*+)"|\\(.)""")
_ESCAPED = re.compile(rb"\\(.)")

_TOKEN = re.compile(
    rb"""\\.|\$'(?:\\.|[^'\\])*+'|'[^']*+'|(?<![^\s;&|(])#[^\n]*+|<<-?|[<>][&|]|&>|\|[|&]?|&&?|\$\(|[\n;()`"]"""
    rb"""|[^\s\\'"`;&|()<>$]++""",
    re.DOTALL,
)
_TOKEN_IN_QUOTES = re.compile(rb'\\.|\$\(|[`"]', re.DOTALL)
_CLOSERS = {b"(": b")", b"$(": b")", b"`": b"`", b'"': b'"', b"{": b"}", b"if": b"fi", b"case": b"esac"}
_CLOSERS |= dict.fromkeys([b"for", b"select", b"until", b"while"], b"done")
_PUNCTUATION = frozenset([b"(", b"$(", b")", b"`", b'"'])
_PIPES = frozenset([b"|", b"|&"])
_SEPARATORS = frozenset([b";", b"\n", b"&", b"&&", b"||"])
_TESTS = frozenset([b"||", b"if", b"until", b"while"])
_BEFORE_COMMAND = _PIPES | _SEPARATORS | _TESTS | {*b"( $( ) ` { ! do elif else then time".split()}
# A line that matches would print the traps that watch its pipelines, or would behave differently under them.
_INSPECTS_SHELL = re.compile(
    rb"\btrap[ \t]*+(?:-[pP]|[;&|)>\n]|\Z)|\btrap\b[^\n]{0,1000}\bDEBUG\b|\bBASH_XTRACEFD\b"
    rb"|\bset[ \t]++-(?:\w{0,20}v|o verbose)"
)
_MINDS_FUNCTRACE = re.compile(rb"\bRETURN\b|\$\{?-|\bSHELLOPTS\b")


def plain_arguments(line: bytes) -> list[bytes]:
    """The words of a line in which a shell would only remove the quotes and start a program; otherwise none."""
    if not _PLAIN_LINE.fullmatch(line):
        return []
    words = [_QUOTED.sub(_unquote, word) for word in _WORD.findall(line)]
    if not words or words[0] in SHELL_WORDS or b"=" in words[0] or words[0].startswith(b"%"):
        return []
    return words


def split_redirections(line: bytes) -> tuple[bytes, list[Redirection]]:
    """Split the simple redirections off the end of a plain line. Any other line is left whole."""
    if not (match := _REDIRECTED_LINE.fullmatch(line)):
        return line, []
    redirections: list[Redirection] = []
    for operator, word in _REDIRECTION.findall(match[2]):
        descriptor, flags = _OPERATORS.get(operator, (2, 1))
        if operator and not (word := _QUOTED.sub(_unquote, word)):
            return line, []
        redirections.append((descriptor, word, flags))
    return match[1], redirections


def _unquote(match: re.Match[bytes]) -> bytes:
    single, double, escaped = match.groups(b"")
    return single or escaped or _ESCAPED.sub(rb"\1", double)


def watch_for(line: bytes, environment: Mapping[bytes, bytes]) -> PipelineWatch | None:
    """The cheapest watch that sees all of the line's pipelines. Misreading the line here never changes how it runs."""
    has_pipe = is_nested = ends_in_pipe = was_separated = False
    tokens = set()
    for token, depth in _tokens(line):
        tokens.add(token)
        if token in _PIPES:
            has_pipe = ends_in_pipe = True
            is_nested |= depth > 0
        elif was_separated and token not in _SEPARATORS:
            # Bash runs no trap of its own process before a subshell.
            is_nested |= ends_in_pipe and token == b"("
            ends_in_pipe = False
        was_separated = depth == 0 and token in _SEPARATORS and token != b"||"  # a command after || may not run
    is_nested |= has_pipe and b"&" in tokens and not tokens.isdisjoint([b"&&", b"||"])
    # The text of a here-document and of an exported function is not followed.
    is_nested |= b"|" in line and not tokens.isdisjoint([b"<<", b"<<-"])
    is_nested |= any(b" | " in environment.get(function_variable(token), b"") for token in tokens)
    if not (has_pipe or is_nested) or _INSPECTS_SHELL.search(line):
        return None
    in_subshells = is_nested and not _MINDS_FUNCTRACE.search(line)
    # With an EXIT trap, a shell no longer becomes its last program, so `(server) & kill $!` would miss the server.
    kills_subshell = b"kill" in tokens and re.search(rb"\)[ \t]*+&(?!&)", line) is not None
    return PipelineWatch(
        at_exit=ends_in_pipe or is_nested,
        in_subshells=in_subshells,
        at_subshell_exit=in_subshells and not kills_subshell,
        tests_status=not tokens.isdisjoint(_TESTS),
    )


def _tokens(line: bytes) -> Iterator[tuple[bytes, int]]:
    """Words and operators, each with the number of groups, loops and substitutions around it."""
    closers: list[bytes] = []
    previous, position = b";", 0
    while match := (_TOKEN_IN_QUOTES if closers[-1:] == [b'"'] else _TOKEN).search(line, position):
        token, position = match[0], match.end()
        if token.startswith(b"#") or (token == b"\n" and previous in (*_PIPES, b"||")):
            continue
        yield token, len(closers)
        if token in _PUNCTUATION or previous in _BEFORE_COMMAND:
            if closers[-1:] == [token]:
                closers.pop()
            elif token in _CLOSERS:
                closers.append(_CLOSERS[token])
        previous = token
