"""Named resources as people write them, for what an agent has and for what a task takes."""

import re
from collections.abc import Iterable, Mapping

from bagflow_common.errors import BadInput
from bagflow_common.units import shorten

MAX_RESOURCES = 100  # they travel with every mention of an agent
MAX_AMOUNT = 10**15
_NAME = re.compile(r"\w[\w.:/@+-]{0,63}")
_AMOUNT = re.compile(r"([0-9]{1,16})(\.0*)?")


def parse_resources(given: object) -> dict[str, int]:
    """From `NAME=N`, several of those, or a mapping. Raises BadInput."""
    if isinstance(given, Mapping):
        given = [f"{name}={amount}" for name, amount in given.items()]
    resources: dict[str, int] = {}
    for text in map(str, given if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]):
        name, equals, amount = (part.strip() for part in text.partition("="))
        if not equals:
            raise BadInput(f"{shorten(text)} is not of the form NAME=N, such as licence=2")
        if not _NAME.fullmatch(name):
            raise BadInput(f"{shorten(name)} is no name for a resource; use up to 64 letters, digits and _.:/@+-")
        if not (match := _AMOUNT.fullmatch(amount)) or int(match[1]) > MAX_AMOUNT:
            raise BadInput(f"{name} takes a whole number from 0 to {MAX_AMOUNT:,}, not {shorten(amount)}")
        if resources.setdefault(name, int(match[1])) != int(match[1]):
            raise BadInput(f"{name} is given twice, as {resources[name]} and as {amount}")
        if len(resources) > MAX_RESOURCES:
            raise BadInput(f"the limit is {MAX_RESOURCES} resources")
    return resources
