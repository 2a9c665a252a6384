import pytest

from bagflow_common.config.agent import resolve_settings
from bagflow_common.errors import BadInput
from bagflow_common.settings import AgentSettings

CLEAN = """\
join = ["lab1:7420", "[::1]:7421"]
listen = "0.0.0.0:7420"
slots = 16
idle-exit = "10m"
grace = 45
overlay = "centralized"
state-dir = "state"

[label]
site = "cloud"
rack = 7
"""


def read(tmp_path, content, **given):
    path = tmp_path / "agent.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return resolve_settings(given, path)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("idle-exit", "Idle_Exit").replace("centralized", " Centralized").replace("16", '"16"'),
        CLEAN.partition("[label]")[0] + 'label = ["site=cloud", "rack=7"]',
    ],
)
def test_a_file_gives_the_same_settings_however_it_was_typed(tmp_path, text):
    assert read(tmp_path, text) == AgentSettings(
        join=["lab1:7420", "[::1]:7421"],
        listen="0.0.0.0:7420",
        slots=16,
        idle_exit_s=600,
        grace_s=45,
        overlay="centralized",
        state_dir=str(tmp_path / "state"),
        labels={"site": "cloud", "rack": "7"},
    )


def test_the_command_line_overrides_the_file(tmp_path):
    settings = read(tmp_path, CLEAN, slots="0", label=("site=lab",), join=("lab2:1",), no_listen=True)
    assert (settings.slots, settings.join, settings.listen, settings.grace_s) == (0, ["lab2:1"], None, 45)
    assert settings.labels == {"site": "lab", "rack": "7"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("slot = 4", "did you mean slots"),
        ("[agent]\nslots = 4", "under no .heading."),
        (CLEAN + "name = 'x'", "name stands among the labels"),
        ("join = lab1:7420", "line 1.*write lines like"),
        ("join = 'lab1'", "join: 'lab1' is not of the form HOST:PORT"),
        ("slots = -1", "whole number"),
        ("slots = 1.5", "whole number"),
        ("slots = true", "one value"),
        ("no-listen = 'false'", "true or false"),
        ("no-listen = true", "needs --join"),
        ("no-listen = true\njoin = 'a:1'\nlisten = 'a:2'", "contradicts"),
        ("advertise = '0.0.0.0:7420'", "other machines can dial"),
        ("lifetime = 04:00:00", "lifetime: it takes one value in quotes"),
        ("idle-exit = 0", "longer than 0"),
        ("idle-exit = 1\nidle_exit = 2", "given twice"),
        ('name = "a\\nb"', "control character"),
        ("label = 'gpu'", "KEY=VALUE"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        pytest.param("slots = " + "[" * 100_000, "nested too deeply", id="deep"),
        pytest.param("slots = " + "9" * 10_000, "not valid TOML", id="long number"),
        pytest.param("#" * 2_000_000, "larger than the limit", id="large"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, content, cause):
    with pytest.raises(BadInput, match=cause):
        read(tmp_path, content)


def test_a_bad_label_is_named(tmp_path):
    (tmp_path / "agent.toml").write_text('[label]\nrack = "7"\nsite = ""\n')
    with pytest.raises(BadInput, match="label: 'site': it is empty"):
        resolve_settings({}, tmp_path / "agent.toml")
