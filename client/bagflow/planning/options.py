"""A bag's options, as keywords and as the command line gives them, checked and turned into its spec."""

import contextlib
import math
import os
import pwd
import re
import time
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import TypeAlias, TypedDict

from bagflow.errors import InputError, as_input_error
from bagflow.planning.combining import SourceOptions
from bagflow.planning.halting import set_halt
from bagflow.planning.needs import parse_gpus, resources_wanted
from bagflow.planning.parents import BagReference
from bagflow.software.setup_line import plan_setup
from bagflow_common.environment.functions import function_variable
from bagflow_common.environment.surroundings import describe_surroundings
from bagflow_common.needs import RANK_PATTERNS, RANKS_FEATURE
from bagflow_common.units import parse_duration, parse_pair, parse_policy, parse_size, shorten
from bagflow_proto.limits import MAX_RANKS
from bagflow_proto.v1.bag_pb2 import BagSpec, Needs, Ranks

Duration: TypeAlias = float | str | timedelta
Size: TypeAlias = int | str
PathName: TypeAlias = str | bytes | os.PathLike[str]
CommandLine: TypeAlias = str | Iterable[PathName | float] | None
Pairs: TypeAlias = Mapping[str, object] | Iterable[str]

MAX_NAME_CHARACTERS = 200
# These defaults were tuned on a job log, where they beat `auto`.
_LINK_THRESHOLD, _SPLIT_THRESHOLD = 1.0, 0.6
_MAX_NUMBER = 2**31 - 1
_ID_BYTES = 6  # among the 10,000 bags that a mesh may hold, two agree once in five million meshes
_ID = re.compile(f"[0-9a-f]{{{2 * _ID_BYTES}}}")


class Options(TypedDict, total=False):
    """The options of `bagflow submit`. None stands for the default."""

    name: str | None
    once: bool
    range: str | Iterable[str] | None
    csv: PathName | Iterable[PathName] | None
    arg_file: PathName | Iterable[PathName] | None  # -a
    null: bool
    colsep: str | None
    header: str | None
    link: bool
    max_args: int | None  # -n
    max_replace_args: int | None  # -N
    context_replace: bool  # -X
    multiple: bool  # -m
    xargs: bool
    plus: bool
    replace: str | None  # -I
    quote: bool
    pipe: bool | os.PathLike[str] | bytes | Iterable[bytes] | None  # True is standard input; a binary file is iterable
    block: Size | None
    recstart: str | bytes | None
    recend: str | bytes | None
    max_lines: int | None  # -L
    jobs: int | str | None
    halt: str | int | None
    delay: Duration | None
    after: BagReference | Iterable[BagReference] | None
    after_each: BagReference | Iterable[BagReference] | None
    strict: bool
    setup: str | None
    attempts: int | None
    max_fails: int | str | None
    timeout: Duration | None
    at_most_once: bool
    speculate: bool
    cores: int | None
    memory: Size | None
    gpus: float | str | None
    resources: Pairs | None
    resource: Pairs | None  # the same, as the command line spells it
    require: Pairs | None
    estimate: Duration | None
    priority: int | None
    max_running: int | None
    env: Pairs | None
    workdir: PathName | None
    input: PathName | Iterable[PathName] | None
    output: PathName | Iterable[PathName] | None
    policy: str | None
    flow: Iterable[str] | None
    ranks: int | None
    pattern: str | None
    traffic: Size | None
    link_threshold: float | str | None
    split_threshold: float | str | None


def new_spec(options: Options) -> BagSpec:
    """A spec with a fresh id and everything but its work. Raises InputError."""
    if unknown := options.keys() - Options.__annotations__.keys():
        raise InputError(f"{min(unknown)!r} is not an option; the options are {', '.join(Options.__annotations__)}")
    with as_input_error():
        policy = parse_policy(options.get("policy"), _listed(options.get("flow")))
    gpus, gpu_millionths = parse_gpus(options.get("gpus"))
    if options.get("resource") and options.get("resources"):
        raise InputError("resource and resources mean the same; give only one")
    spec = BagSpec(
        id=os.urandom(_ID_BYTES).hex(),
        name=_name(options.get("name")),
        env=_environment(options.get("env")),
        needs=Needs(
            cores=whole_number("--cores", options.get("cores"), least=1),
            memory_bytes=size_bytes("--memory", options.get("memory")),
            gpus=gpus,
            gpu_millionths=gpu_millionths,
            resources=resources_wanted(options.get("resource") or options.get("resources")),
            labels=_labels(options.get("require")),
        ),
        policy=policy,
        attempts=whole_number("--attempts", options.get("attempts"), least=1),
        timeout_s=seconds("--timeout", options.get("timeout")),
        estimate_s=seconds("--estimate", options.get("estimate")),
        max_running=whole_number("--max-running", options.get("max_running"), least=1),
        priority=whole_number("--priority", options.get("priority"), least=-_MAX_NUMBER),
        at_most_once=bool(options.get("at_most_once")),
        speculate=bool(options.get("speculate")),
        submitted_unix_s=time.time(),
        ranks=_ranks(options),
        umask=_umask(),
        submitter=submitter(),
    )
    spec.max_fails, spec.max_fails_percent = _max_fails(options.get("max_fails"))
    set_halt(spec, options.get("halt"))
    spec.delay_s = _delay_s(options.get("delay"))
    spec.surroundings.CopyFrom(describe_surroundings(spec.env))
    if (setup := options.get("setup")) is not None:
        spec.setup.CopyFrom(plan_setup(setup))
    if options.get("strict"):
        spec.command.strict = True
    if spec.HasField("ranks"):
        spec.features.append(RANKS_FEATURE)
    if spec.at_most_once and spec.attempts > 1:
        raise InputError("--at-most-once never starts a task twice, so it cannot go with --attempts")
    if spec.speculate and spec.at_most_once:
        raise InputError("--at-most-once never starts a task twice, so it cannot go with --speculate")
    if spec.speculate and spec.HasField("ranks"):
        raise InputError("--speculate races single tasks on idle agents, so it cannot go with --ranks")
    if spec.delay_s and (spec.speculate or spec.HasField("ranks")):
        raise InputError("--delay starts one process at a time, so it cannot go with --speculate or --ranks")
    return spec


def seconds(option: str, duration: Duration | None) -> float:
    """A duration option in seconds, or 0 if it is not given."""
    if duration is None:
        return 0.0
    if isinstance(duration, timedelta):
        duration = duration.total_seconds()
    if isinstance(duration, str) and duration.endswith("%"):
        raise InputError(f"{option} takes a duration such as 90s, not a share of the usual run time; see --speculate")
    with as_input_error(f"{option}: "):
        value = parse_duration(duration) if isinstance(duration, str) else duration
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise InputError(f"{option} must be a duration above zero, such as 90s or 5m, not {duration!r}")
    return value


def size_bytes(option: str, size: Size | None) -> int:
    """A size option in bytes, or 0 if it is not given."""
    with as_input_error(f"{option}: "):
        return 0 if size is None else parse_size(str(size))


def paths(given: PathName | Iterable[PathName] | None) -> list[bytes]:
    several = [given] if isinstance(given, str | bytes | os.PathLike) else given or ()
    return list(dict.fromkeys(map(os.fsencode, several)))


def path_templates(options: Options) -> list[bytes]:
    return [*paths(options.get("input")), *paths(options.get("output"))]


def source_options(options: Options) -> SourceOptions:
    def files(given: PathName | Iterable[PathName] | None) -> tuple[str, ...]:
        return tuple(map(os.fsdecode, [given] if isinstance(given, str | bytes | os.PathLike) else given or ()))

    return SourceOptions(
        ranges=tuple(map(str, _listed(options.get("range")))),
        csv_files=files(options.get("csv")),
        arg_files=files(options.get("arg_file")),
        null=bool(options.get("null")),
        colsep=options.get("colsep"),
        header=options.get("header"),
        link=bool(options.get("link")),
    )


def submitter() -> str:
    """Who submits from this process. A task that submits bags is not its user, whose `last` bag stays the same."""
    try:
        user = pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        user = str(os.getuid())
    within = f" in bag {bag}" if (bag := os.environ.get("BAGFLOW_BAG")) else ""
    return f"{user}@{os.uname().nodename}{within}".encode(errors="replace").decode()


def is_bag_id(text: str) -> bool:
    return bool(_ID.fullmatch(text))


def check_text(what: str, text: str) -> str:
    """Protocol strings are UTF-8, which a command line need not be."""
    if any(0xD800 <= ord(character) <= 0xDFFF for character in text):
        raise InputError(f"{what} {shorten(text)} is not valid UTF-8")
    return text


def _umask() -> int | None:
    """`os.umask` reads the mask only by setting it, which would affect files that other threads create meanwhile."""
    with open("/proc/thread-self/status", "rb") as status:
        return next((int(line.split()[1], 8) for line in status if line.startswith(b"Umask:")), None)


def _name(name: str | None) -> str:
    if name is None:
        return ""
    if not isinstance(name, str) or not name.strip() or len(name) > MAX_NAME_CHARACTERS:
        raise InputError(f"--name must be text of 1 to {MAX_NAME_CHARACTERS} characters")
    return check_text("the name", name)


def _max_fails(given: int | str | None) -> tuple[int, float]:
    """A count, or else a percentage."""
    if given is None:
        return 0, 0.0
    text = str(given).strip()
    if re.fullmatch("[0-9]{1,10}", text) and 1 <= int(text) <= _MAX_NUMBER:
        return int(text), 0.0
    if re.fullmatch(r"[0-9]{0,9}\.?[0-9]{1,9} ?%", text) and 0 < float(text[:-1]) <= 100:
        return 0, float(text[:-1])
    raise InputError(
        f"--max-fails must be a whole number from 1, or a percentage above 0 and up to 100%, not {shorten(text)}"
    )


def _delay_s(given: Duration | None) -> float:
    if isinstance(given, str) and given.endswith("auto"):
        raise InputError("--delay does not adapt itself; leave out `auto`, and use --attempts for tasks that fail")
    is_zero = not given or (isinstance(given, str) and re.fullmatch(r"[0.]+[smhd]?", given))
    return 0.0 if is_zero else seconds("--delay", given)


def _ranks(options: Options) -> Ranks | None:
    if options.get("ranks") is None:
        for key in ("pattern", "traffic", "link_threshold", "split_threshold"):
            if options.get(key) is not None:
                raise InputError(f"--{key.replace('_', '-')} describes a task of several ranks, so it needs --ranks N")
        return None
    if options.get("policy") is not None:
        raise InputError("--policy moves single tasks between agents, so it cannot go with --ranks")
    pattern = options.get("pattern")
    if pattern is not None and pattern not in RANK_PATTERNS:
        raise InputError(f"--pattern is one of {', '.join(RANK_PATTERNS)}, not {shorten(str(pattern))}")
    traffic_bytes_per_s = size_bytes("--traffic", options.get("traffic"))
    communicates = pattern not in (None, RANK_PATTERNS[0]) or traffic_bytes_per_s > 0
    return Ranks(
        count=whole_number("--ranks", options.get("ranks"), least=1, most=MAX_RANKS),
        pattern=pattern or RANK_PATTERNS[0],
        traffic_bytes_per_s=traffic_bytes_per_s,
        link_threshold=_threshold("--link-threshold", options.get("link_threshold"), _LINK_THRESHOLD),
        split_threshold=_threshold(
            "--split-threshold", options.get("split_threshold"), _SPLIT_THRESHOLD * communicates
        ),
    )


def _threshold(option: str, given: float | str | None, default: float) -> float | None:
    if given is None:
        return default
    if given == "auto":
        return None
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if 0 <= float(given) <= 1:
            return float(given)
    raise InputError(f"{option} must be a fraction from 0 to 1, such as 0.8, or auto, not {shorten(str(given))}")


def whole_number(option: str, number: int | None, *, least: int, most: int = _MAX_NUMBER) -> int:
    if number is None:
        return 0
    if not hasattr(number, "__index__") or not least <= number <= most:
        raise InputError(f"{option} must be a whole number from {least:,} to {most:,}, not {number!r}")
    return int(number)


def _listed(given: Pairs | None) -> list[str]:
    if isinstance(given, Mapping):
        return [f"{key}={value}" for key, value in given.items()]
    return [given] if isinstance(given, str) else list(given or ())


def _labels(given: Pairs | None) -> dict[str, str]:
    labels: dict[str, str] = {}
    for text in _listed(given):
        with as_input_error("--require: "):
            key, value = parse_pair(check_text("the label", text))
        if labels.setdefault(key, value) != value:
            raise InputError(f"--require: no agent can have both {key}={labels[key]} and {key}={value}")
    return labels


def _environment(given: Pairs | None) -> list[bytes]:
    """The variables, sorted so that the order of the options does not change a task's identity."""
    variables = {}
    for text in _listed(given):
        key, equals, value = text.partition("=")
        if not key or "\0" in text:
            raise InputError(f"--env: {shorten(text)} is not of the form KEY=VALUE or KEY")
        if text == "_" or (not equals and "," in key):
            raise InputError(f"--env {key}: name each variable in an --env of its own")
        if not equals and (function := os.fsdecode(function_variable(os.fsencode(key)))) in os.environ:
            variables[function] = os.environ[function]
            if key not in os.environ:
                continue
        if not equals and key not in os.environ:
            raise InputError(f"--env {key}: that variable is not set here; set it, or write --env {key}=VALUE")
        variables[key] = value if equals else os.environ[key]
    return [os.fsencode(f"{key}={value}") for key, value in sorted(variables.items())]
