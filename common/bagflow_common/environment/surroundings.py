"""The submitter's locale, time zone and other settings that silently change a result, and are no secret."""

import os
import shutil
import subprocess
from collections.abc import Iterable, Mapping

from bagflow_common.environment.inherited import inherited_environment
from bagflow_common.software.description import active_prefix
from bagflow_proto.v1.bag_pb2 import Surroundings

_LOCALE_VARIABLES = (
    *(b"LANG", b"LC_ALL", b"LC_COLLATE", b"LC_CTYPE", b"LC_MESSAGES", b"LC_MONETARY", b"LC_NUMERIC", b"LC_TIME"),
    *(b"LC_ADDRESS", b"LC_IDENTIFICATION", b"LC_MEASUREMENT", b"LC_NAME", b"LC_PAPER", b"LC_TELEPHONE"),
)
CARRIED_VARIABLES = (
    *_LOCALE_VARIABLES,
    *(b"LANGUAGE", b"TZ", b"SOURCE_DATE_EPOCH"),
    *(b"POSIXLY_CORRECT", b"QUOTING_STYLE", b"TIME_STYLE", b"BLOCKSIZE", b"BLOCK_SIZE"),
    *(b"PYTHONHASHSEED", b"PYTHONIOENCODING", b"PYTHONUTF8", b"PERL_HASH_SEED", b"PERL_UNICODE"),
)
_BUILT_IN_LOCALES = (b"", b"C", b"POSIX")
_ZONE_FOLDER = b"/usr/share/zoneinfo"
_MAX_ZONE_BYTES = 1 << 16
_UTC_RULE = "UTC0"
# Asking takes a process, which every bag would pay for. A missing locale is asked for again, as it may get installed.
_working_locale_settings: set[tuple[tuple[bytes, bytes], ...]] = set()


def describe_surroundings(settings: Iterable[bytes]) -> Surroundings:
    """The settings of this process. `settings` are the bag's own NAME=VALUE, which override them."""
    environment = inherited_environment()
    variables = [name + b"=" + environment[name] for name in CARRIED_VARIABLES if name in environment]
    environment |= parse_settings(settings)
    name, rule = _time_zone(environment)
    return Surroundings(
        variables=variables,
        has_locale=_has_locale(environment),
        time_zone=name,
        time_zone_rule=rule,
        active_prefix=active_prefix(),
    )


def parse_settings(settings: Iterable[bytes]) -> dict[bytes, bytes]:
    return {name: value for name, _, value in (setting.partition(b"=") for setting in settings)}


def adopt_variables(environment: dict[bytes, bytes], home: Surroundings) -> None:
    for name in CARRIED_VARIABLES:
        environment.pop(name, None)
    environment |= parse_settings(home.variables)


def adopt_time_zone(environment: dict[bytes, bytes], home: Surroundings) -> None:
    """Set TZ only if the task would otherwise be in another zone, or silently in UTC."""
    name, rule = _time_zone(environment)
    is_same = rule == home.time_zone_rule and (rule == _UTC_RULE or home.time_zone in ("", name))
    if home.time_zone_rule and not is_same:
        wanted = home.time_zone.encode()
        is_installed = wanted and _time_zone({**environment, b"TZ": wanted})[1]
        environment[b"TZ"] = wanted if is_installed else home.time_zone_rule.encode()


def missing_locale(environment: Mapping[bytes, bytes], home: Surroundings) -> str:
    """A locale that the submitter has and this machine lacks. Programs would silently fall back to the C locale."""
    if not home.has_locale or _has_locale(environment):
        return ""
    names = _locale_names(environment)
    name = next((name for name in names if not _has_locale({**environment, b"LC_ALL": name})), names[0])
    return name.decode(errors="backslashreplace")


def _locale_names(environment: Mapping[bytes, bytes]) -> list[bytes]:
    variables = [b"LC_ALL"] if environment.get(b"LC_ALL") else _LOCALE_VARIABLES
    names = dict.fromkeys(environment.get(variable, b"") for variable in variables)
    return [name for name in names if name not in _BUILT_IN_LOCALES]


def _has_locale(environment: Mapping[bytes, bytes]) -> bool:
    if not _locale_names(environment):
        return True
    settings = {name: environment[name] for name in (*_LOCALE_VARIABLES, b"LOCPATH") if name in environment}
    if (key := tuple(settings.items())) not in _working_locale_settings:
        # `locale` complains on standard error, and exits with 0 all the same.
        program = shutil.which("locale", path=os.defpath)
        if not program or subprocess.run([program], env=settings, capture_output=True).stderr:
            return False
        _working_locale_settings.add(key)
    return True


def _time_zone(environment: Mapping[bytes, bytes]) -> tuple[str, str]:
    """The zone's name and present rule, each empty if unknown, as where TZ holds a rule itself."""
    setting = environment.get(b"TZ", b"/etc/localtime").removeprefix(b":")
    path = os.path.realpath(os.path.join(environment.get(b"TZDIR") or _ZONE_FOLDER, setting))
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return "", "" if b"TZ" in environment else _UTC_RULE
    with open(path, "rb") as file:
        content = file.read(_MAX_ZONE_BYTES)
    if not (content.startswith(b"TZif") and content.endswith(b"\n")):
        return "", ""
    rule = content[:-1].rpartition(b"\n")[2]  # the last line; see tzfile(5)
    return path.partition(b"/zoneinfo/")[2].decode(errors="replace"), rule.decode(errors="replace")
