"""A value in a one-word shell line stays text. Real shells are the judges."""

import subprocess

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from bagflow_common.errors import BadInput
from bagflow_common.templates.command import Template
from bagflow_proto.v1.bag_pb2 import Command

HOSTILE = [
    b"$(touch ran)",
    b"`touch ran`",
    b"a'b\"c",
    b"'; touch ran; '",
    b'"; touch ran; "',
    b"a[$(touch ran)]",
    b"one\nEOF\ntouch ran\n",
    b"  * ? [a-z]  ~ & ${HOME} !! %s {} {a,b} }) #",
    b"back\\slash\\n\\",
    b"\xff\xfe\x81\x82\x88\x01\x7f caf\xc3\xa9",
    b"-n",
    b"",
]
# Each line, and what it prints when the value is V.
PORTABLE = {
    "printf '<%s>' {}": "<V>",
    "printf '<%s>'": "<V>",
    "printf '<%s>'\n": "<V>",
    "printf '<%s>' a{}b{}": "<aVbV>",
    "printf '<%s>' \"a {} b\"": "<a V b>",
    "printf '<%s>' 'a {} b'": "<a V b>",
    "printf '<%s>' \"it's {}\" 'a \"{}\"' \\'{} \\\"{}": '<it\'s V><a "V"><\'V><"V>',
    "printf '<%s>' \"$(printf '%s.' {} \"{}\" '{}')\"": "<V.V.V.>",
    "printf '<%s>' \"$(case a in a) printf %s. {};; (b) :;; esac) {}\"": "<V. V>",
    "printf '<%s>' \"$( (printf %s. {}); printf %s. '{}' ) {}\"": "<V.V. V>",
    "x=`printf %s. {} '{}' \"{}\"`; printf '<%s>' \"$x\"": "<V.V.V.>",
    "printf '<%s>' \"`printf %s. {} \\\"{}\\\" '{}'`\"": "<V.V.V.>",
    'x=`y=\\`printf %s. {}\\`; printf %s "$y"`; printf \'<%s>\' "$x"': "<V.>",
    'printf \'<%s>\' ${x:-{}} "${x:-{}}" ${x:-\'{}\'} "${x:-"{}"}"': "<V><V><V><V>",
    "printf '<%s>' \"${x:-'{}'}\"": "<'V'>",
    "x={}.; printf '<%s>' \"${x#{}}\" \"${x#'{}'}\"": "<.><.>",
    "x=1; printf '<%s>' $x{} \"$x{}\"": "<1V><1V>",
    "printf '<%s>' \\{} \"\\{}\" '\\{}' \\\\{}": "<V><\\V><\\V><\\V>",
    "printf '<%s>' ${} \"${}\" '${}' \\${}": "<$V><$V><$V><$V>",
    "cat <<EOF\n{} '{}' \"{}\" \\{} ${} ${x:-{}} $(printf %s. {})\nEOF": "V 'V' \"V\" \\V $V V V.\n",
    "cat <<-A; cat <<'B'\n\t{}\n\tA\nit's\nB\nprintf '<%s>' {}": "V\nit's\n<V>",
    "printf a # it's {}\nprintf '<%s>' {} a#{}": "a<V><a#V>",
    "f() { printf '<%s>' {} \"$1\"; }; set -- a; f b": "<V><b>",
    "IFS=a; printf '<%s>' {}": "<V>",
    "case {} in {}) printf same;; esac; [ {} = {} ] && printf 100%%": "same100%",
    "printf $((1 << 2)); printf '<%s>' {}": "4<V>",
    "printf $(( $(printf %s {} | wc -c) * 0 ))": "0",
}
BASH_ONLY = {
    "printf '<%s>' $'a\\t{}\\'{}\\t' $'\\{}' $\"{}\"": "<a\tV'V\t><\\V><V>",
    "cat <<< {}; cat <(printf '<%s>' {})": "V\n<V>",
    "a=({} '{}'); a[2]={}; printf '<%s>' \"${a[@]}\" {x,{}}": "<V><V><V><x><V>",
    "x=a; printf '<%s>' \"${x/a/{}}\"": "<V>",
    "[[ {} == {} && 1 -eq 1 && . =~ ^({}|.)$ ]] && printf yes": "yes",
}
ARITHMETIC = {
    "echo $(( {} + 1 ))": "3",
    'echo "$(( (1 + "{}") * ${x:-{}} ))"': "6",
    "echo $[{} + 1]": "3",
    "(( x = {} )); echo $x": "2",
    "for ((i = 0; i < {}; i++)); do printf $i; done": "01",
    "let x={}+1; echo $x": "3",
    "declare -i x={}; echo $x": "2",
    "if [[ {} -gt 1 ]]; then echo yes; fi": "yes",
    "[[ a && ( 3 -gt '{}' ) ]] && echo yes": "yes",
    "a=(x y z); echo ${a[{}]}": "z",
    "a[{}]=z; echo ${!a[@]}": "2",
    "a=([0]=y [{}]=z); echo ${!a[@]}": "0 2",
    "s=abcdef; echo ${s:{}:{}}": "cd",
    "echo {1..{}}": "1 2",
    "echo `echo $(({} * 2))`": "4",
    "cat <<EOF\n$(({} * 2))\nEOF": "4",
    "exec 2>&1; echo out >&{}": "out",
}


def template(line, columns=("1",)):
    return Template(Command(words=[line.encode() if isinstance(line, str) else line], columns=columns))


def run(shell, arguments, directory):
    done = subprocess.run([shell, *arguments], cwd=directory, capture_output=True, stdin=subprocess.DEVNULL)
    assert not list(directory.iterdir())
    assert done.stderr == b""
    return done.stdout


@pytest.fixture(scope="module")
def empty(tmp_path_factory):
    return tmp_path_factory.mktemp("empty")


@pytest.mark.parametrize(
    ("shell", "line"), [*(("sh", line) for line in PORTABLE), *(("bash", line) for line in PORTABLE | BASH_ONLY)]
)
def test_a_value_stays_text_wherever_it_stands(shell, line, empty):
    parsed = template(line)
    for value in HOSTILE:
        expected = (PORTABLE | BASH_ONLY)[line].encode().replace(b"V", value)
        assert run(shell, parsed.render([value], 1, 1), empty) == expected
    value = b"".join(HOSTILE)
    assert run(shell, [b"-c", parsed.display([value], 1, 1)], empty) == run(shell, parsed.render([value], 1, 1), empty)


@pytest.mark.parametrize("line", ARITHMETIC)
def test_arithmetic_takes_only_whole_numbers(line, empty):
    parsed = template(line)
    assert run("bash", parsed.render([b"2"], 1, 1), empty).decode().strip() == ARITHMETIC[line]
    for value in [*HOSTILE, b"x", b"1.5", b"1\n"]:
        with pytest.raises(BadInput, match="must be a whole number"):
            parsed.render([value], 1, 1)
        with pytest.raises(BadInput, match="must be a whole number"):
            parsed.check([value])


@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_several_values_are_words_of_their_own_unless_quoted(shell, empty):
    parsed = template("printf '<%s>' {} \"{}\" '{}' {2}", ["1", "2"])
    assert run(shell, parsed.render([b"a b", b"*"], 1, 1), empty) == b"<a b><*><a b *><a b *><*>"


def test_values_do_not_leak_into_the_environment(empty):
    assert b"secret" not in run("bash", template(": {}; env").render([b"secret"], 1, 1), empty)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("cat <<'EOF'\n{}\nEOF", "write <<EOF in place of <<'EOF'"),
        ("cat <<{}\na", "end of a here-document"),
        ("cat <<EOF\n{}", "no line with only EOF"),
        ("cat <<EOF\na\nEOF", "cannot be appended"),
        ("echo `echo \\{}`", "use \\$\\(...\\)"),
        ("echo ${x{}}", "variable's name"),
        ("echo ${!{}}", "variable's name"),
        ("echo 'a {}", "opens '"),
        ('echo "$(a {}"', "opens"),
        ("sleep 1;", "would run as a program"),
        ("true &&\n", "would run as a program"),
        ("", "would run as a program"),
        ("echo " + "$(" * 5000 + "{}", "50 deep"),
    ],
    ids=lambda text: text[:30],
)
def test_what_cannot_be_made_safe_is_refused(line, cause):
    with pytest.raises(BadInput, match=cause):
        template(line)


def commands_around(inner):
    """Commands that print each word exactly, with other commands nested in them."""
    hole = st.just("{}")
    substitution = st.one_of(
        inner.map(lambda command: f"$( {command}\n)"),
        inner.map(lambda command: f"$(case a in a) {command}\n;; esac)"),
    )
    in_double = st.one_of(hole, st.sampled_from(["'", " ", '\\"', "\\\\", "#", ")", "${u:-{}}"]), substitution)
    in_single = st.sampled_from(["{}", '"', " ", "\\", "$(", "`", "#"])
    bare = st.one_of(
        hole,
        st.sampled_from(["a", "\\'", '\\"', "\\ ", "${u:-{}}", "${u:-'{}'}", "$((1<<2))"]),
        st.lists(in_double, max_size=4).map(lambda parts: '"' + "".join(parts) + '"'),
        st.lists(in_single, max_size=4).map(lambda parts: "'" + "".join(parts) + "'"),
    )
    printing = st.lists(bare, min_size=1, max_size=4).map(lambda parts: "printf '<%s>' " + "".join(parts))
    escapes = str.maketrans({"\\": "\\\\", "`": "\\`"})
    return st.one_of(
        printing,
        st.tuples(printing, inner).map(" # it's \"{}\n".join),
        st.lists(in_double, max_size=4).map(
            lambda parts: f"cat <<E{len(str(parts))}\n{''.join(parts)}.\nE{len(str(parts))}\n:"
        ),
        inner.filter(lambda command: "\\{}" not in command).map(
            lambda command: f'v=`{command.translate(escapes)}\n`; printf %s "$v"'
        ),
    )


COMMANDS = st.recursive(st.just("printf '<%s>' {}"), commands_around, max_leaves=6)
VALUES = st.lists(st.sampled_from(HOSTILE) | st.binary(max_size=8), max_size=4).map(
    lambda parts: b"".join(parts).replace(b"\0", b"")
)


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(line=COMMANDS, value=VALUES)
def test_any_value_behaves_like_a_plain_word_in_generated_commands(line, value, empty):
    line = ": {}; " + line
    for shell in ("sh", "bash"):
        plain = run(shell, ["-c", line.replace("{}", "WORD")], empty)
        for arguments in (template(line).render([value], 1, 1), [b"-c", template(line).display([value], 1, 1)]):
            assert run(shell, arguments, empty) == plain.replace(b"WORD", value)


FRAGMENTS = [*"{}$()[]'\"`\\#\n <>|&;=:-!.%/01a", "{}", "{#}", "{a}", "{{a}}", "<<", "<<A", "\nA\n", "$((", "))", "${"]
FRAGMENTS += ["[[ ", " ]]", " -eq ", "case ", " in ", "esac", "let ", "a[", "]=", "..", "\udcff", "é", "\0"]


@settings(derandomize=True, deadline=None, max_examples=1500, database=None)
@given(
    words=st.lists(st.lists(st.sampled_from(FRAGMENTS), max_size=16).map("".join), min_size=1, max_size=2),
    columns=st.sampled_from([[], ["1"], ["a", "2"], ["a b", "%"]]),
)
@example(words=["echo {}\\"], columns=["1"])
def test_the_parser_renders_or_refuses_any_text(words, columns):
    command = Command(words=[word.encode(errors="surrogateescape") for word in words], columns=columns)
    values = [b"VALUE"] * len(columns)
    try:
        parsed = Template(command)
        arguments = parsed.render(values, 1, 1)
    except BadInput:
        return
    assert b"\0" not in b"".join(arguments) + parsed.display(values, 1, 1)
    if parsed.needs_shell:
        # A value appears only in the assignments that come before the user's text.
        assert arguments[1].count(b"VALUE") == arguments[1].count(b"VALUE'; ")
