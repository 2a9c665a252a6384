import pytest

from bagflow_common.errors import BadInput
from bagflow_common.units import format_address, parse_address, parse_duration, parse_pair, parse_policy, parse_size
from bagflow_proto.v1.bag_pb2 import Flow, Policy

BAD_NUMBERS = ["", " ", "-1", "nan", "inf", "1,5", "1.2.3", "1e3", "\u0663", "9" * 100_000, "9" * 100_000 + "!"]


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90", 90),
        ("0", 0),
        (".5", 0.5),
        ("90s", 90),
        ("250ms", 0.25),
        (" 5 Min ", 300),
        ("1h 30m", 5400),
        ("2d", 172800),
    ],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", [*BAD_NUMBERS, "1:30", "1h30", "5x", "m", "9999d"], ids=lambda text: text[-8:])
def test_bad_durations(text):
    with pytest.raises(BadInput, match="duration") as error:
        parse_duration(text)
    assert len(str(error.value)) < 200


@pytest.mark.parametrize(
    ("text", "size"),
    [("100", 100), ("1k", 1024), ("5MB", 5 << 20), ("4 GiB", 4 << 30), ("1.5g", 3 << 29), ("1T", 1 << 40)],
)
def test_sizes_are_binary(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", [*BAD_NUMBERS, "4X", "G", "9999999P"], ids=lambda text: text[-8:])
def test_bad_sizes(text):
    with pytest.raises(BadInput, match="size"):
        parse_size(text)


def test_pairs():
    assert parse_pair("a=b=c") == ("a", "b=c")
    assert parse_pair("a=") == ("a", "")
    for text in ("a", "=b"):
        with pytest.raises(BadInput, match="KEY=VALUE"):
            parse_pair(text)


@pytest.mark.parametrize(("text", "host"), [("lab-1.example:7420", "lab-1.example"), ("[::1]:7420", "::1")])
def test_addresses(text, host):
    assert parse_address(text) == (host, 7420)
    assert format_address(host, 7420) == text


@pytest.mark.parametrize("text", ["lab1", ":7420", "::1:7420", "http://a:1", "a:b", "a b:1", "a:65536", "a:0"])
def test_bad_addresses(text):
    with pytest.raises(BadInput, match=r"HOST:PORT|from 1 to 65535"):
        parse_address(text)


def test_only_a_listener_may_ask_for_any_port():
    assert parse_address("0.0.0.0:0", listening=True) == ("0.0.0.0", 0)


def test_policies():
    assert parse_policy(None) == Policy()
    assert parse_policy("vector") == Policy(kind=Policy.KIND_VECTOR)
    policy = parse_policy("vector", ["Endgame: speed = 1", "queue=-0.7,latency=-0.3"])
    assert policy.flood == policy.steady == Flow(queue=-0.7, latency=-0.3)
    assert policy.endgame == Flow(speed=1)


def test_a_phase_of_zero_weights_differs_from_an_unset_one():
    policy = parse_policy("vector", ["flood:queue=0"])
    assert policy.HasField("flood")
    assert not policy.HasField("steady")


@pytest.mark.parametrize(
    ("kind", "flows", "cause"),
    [
        ("fast", [], "not a policy"),
        (None, ["queue=1"], "add --policy vector"),
        ("vector", ["start:queue=1"], "not a phase"),
        ("vector", ["size=1"], "not a weight"),
        ("vector", ["queue=-0,7"], "not a weight"),
        ("vector", ["queue=nan"], "needs a number"),
        ("vector", ["queue"], "needs a number"),
        ("vector", ["queue=1,queue=2"], "twice"),
        ("vector", ["queue=1", "speed=1"], "twice"),
    ],
)
def test_bad_policies(kind, flows, cause):
    with pytest.raises(BadInput, match=cause):
        parse_policy(kind, flows)
