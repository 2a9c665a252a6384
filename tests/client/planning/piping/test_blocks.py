"""`--pipe` cuts its input where GNU parallel does, or says what to write instead."""

import io
import itertools
import random
import shutil
import subprocess

import pytest

import bagflow
from bagflow.planning.piping import splitting
from bagflow.planning.plan import plan_bag
from support.isolation import require

FLAGS = {"max_replace_args": "-N", "max_args": "-n", "max_lines": "-L"}
NUMBERS = b"".join(b"%d\n" % number for number in range(40))
READS = b"".join(b">read %d\nAC>GT\n%b\n" % (number, b"N" * number) for number in range(12))
NOISE = random.Random(1).randbytes(3000)


def blocks(source, **options):
    values = plan_bag("cat", None, {"pipe": source, **options}).values
    return (values.take() for _ in values)


def gnu_blocks(data, **options):
    require(shutil.which("parallel"), "GNU parallel is not installed")
    flags = [word for key, value in options.items() for word in (FLAGS.get(key, f"--{key}"), str(value))]
    argv = ["parallel", "--will-cite", "-k", "--pipe", *flags, "cat; printf '<cut>'"]
    return subprocess.run(argv, input=data, capture_output=True, check=True).stdout.split(b"<cut>")[:-1]


CASES = [
    (b"", {}),
    (NUMBERS, {"block": 25}),
    (NUMBERS, {"block": 55}),  # it ends exactly with a block
    (b"a\n" + b"long" * 20 + b"\n" + NUMBERS + b"no end", {"block": 8}),
    (NUMBERS, {"max_replace_args": 9, "block": 4}),
    (b"\n\n\n\na\n\nb", {"max_args": 1}),
    (NUMBERS, {"max_lines": 7, "block": 30}),
    (b"\n" + NUMBERS, {"max_lines": 9, "block": 10}),
    (NUMBERS, {"max_lines": 4, "max_replace_args": 3}),
    (NUMBERS, {"max_replace_args": 0, "block": 40}),
    (NUMBERS, {"header": ":", "block": 30}),
    (NUMBERS, {"header": 3, "max_replace_args": 15}),
    (b"#a\n#b\n" + NUMBERS, {"header": r"(#.*\n)*", "block": 50}),
    (b"only a header\n", {"header": ":"}),
    (b"half a header", {"header": ":"}),
    (READS, {"recstart": ">", "block": 60}),
    (READS, {"recstart": ">", "recend": r"\n", "max_replace_args": 5}),
    (b"a\n\n\nb\n\nc\n\n\n\nd\n", {"recend": r"\n\n", "max_replace_args": 2}),
    (NOISE, {"recend": r"\0", "block": "0.5k"}),
    (NOISE, {"recend": "", "block": "1k"}),
    (NOISE, {"recend": "", "block": "1K"}),
]


@pytest.mark.parametrize(("data", "options"), CASES, ids=[f"{at}{options}" for at, (_, options) in enumerate(CASES)])
def test_blocks_are_gnu_parallels_however_the_input_arrives(data, options):
    expected = gnu_blocks(data, **options)
    assert list(blocks(data, **options)) == expected
    assert list(blocks((data[at : at + 3] for at in range(0, len(data), 3)), **options)) == expected


def test_files_and_paths_are_read_too(tmp_path):
    (path := tmp_path / "numbers").write_bytes(NUMBERS)
    with path.open("rb") as buffered, path.open("rb", buffering=0) as raw:
        for source in (path, buffered, raw):
            assert list(blocks(source, block=60)) == list(blocks(NUMBERS, block=60))


def test_counted_records_do_not_wait_for_a_full_block():
    def slow():
        yield b"a\nb\n"
        raise AssertionError("it read ahead")

    assert list(itertools.islice(blocks(slow(), max_replace_args=1), 2)) == [b"a\n", b"b\n"]


@pytest.mark.parametrize("options", [{"block": 10}, {"max_replace_args": 1}, {"header": "never"}])
def test_endless_input_without_a_boundary_is_refused(options, monkeypatch):
    monkeypatch.setattr(splitting, "MAX_BLOCK_BYTES", 5000)
    monkeypatch.setattr(splitting, "_MAX_HEADER_BYTES", 1000)
    with pytest.raises(ValueError, match=r"over 2 GiB|--header matches nothing"):
        list(bagflow.shell_lines("cat", pipe=itertools.repeat(b"x" * 100), **{"block": 10, **options}))


@pytest.mark.parametrize(
    ("command", "options", "advice"),
    [
        ("cat", {"pipe": None, "block": "1M"}, "needs --pipe"),
        ("cat", {"pipe": None, "max_lines": 2}, "use -N"),
        (None, {}, "command"),
        ("cat > {}.out", {}, r"write \{\{\}\}"),
        ("cat", {"block": "10MB"}, "such as 500, 64k or 10M"),
        ("cat", {"block": -1}, "from 1"),
        ("cat", {"block": "2G"}, "below 2G"),
        ("cat", {"recend": "", "max_args": 2}, "use --block"),
        ("cat", {"header": "[[:alpha:]]+"}, "Perl's"),
        ("cat", {"null": True}, "--recend"),
        ("cat", {"arg_file": "x"}, "< FILE"),
        ("cat", {"halt": "now,fail=5%"}, "a number"),
        ("cat", {"ranks": 2}, "--ranks"),
        ("cat", {"pipe": "name.txt"}, "pathlib.Path"),
        ("cat", {"pipe": io.StringIO("a\n")}, "binary file"),
        ("cat", {"pipe": ["a\n"]}, "must give bytes"),
    ],
)
def test_refusals(command, options, advice):
    with pytest.raises(bagflow.InputError, match=advice):
        list(bagflow.shell_lines(command, **{"pipe": NUMBERS, **options}))
