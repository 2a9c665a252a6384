"""Gives a call the digest of all that the client knows of it: its code, its arguments and its settings."""

import functools
import hashlib
import marshal
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import cachetools

from bagflow.executor.resuming.identity.modules import ReachedCode, UserModules
from bagflow.executor.resuming.identity.values import MARSHAL_VERSION, Mentions, ValueHasher, travels_by_value
from bagflow.pickling.bindings import is_definition
from bagflow.pickling.packer import Definition, Packer
from bagflow_common.calls.loading.module_state import Address
from bagflow_common.calls.loading.unpacking import SCALARS

# Digests are stored, so any change to what is hashed, or how, needs a new label.
_LABEL = b"bagflow call identity 1"
DIGEST_BYTES = 16
# Tells the part for a global's value from the part for the statements that set it.
VALUE_OF = "the value of "
_DEFINITIONS_REMEMBERED = 256

Definitions = dict[object, tuple[bytes, Mentions]]


@dataclass(slots=True, eq=False)
class Code:
    """A callable with all that it reaches. Calls of the same code count as the same work."""

    label: str  # the same for each version of a function
    digest: bytes
    mentions: Mentions
    reach: ReachedCode
    parts: dict[str, bytes]  # digests by which to tell the user what changed


class CallIdentities:
    """Identifies the calls of one generation of workers. Its methods raise whatever `ValueHasher.digest` does."""

    def __init__(self, modules: UserModules, packer: Packer, common: Mentions) -> None:
        """The parts of `common` are what every call depends on."""
        self._modules = modules
        self._packer = packer
        # The packer's key for a definition changes whenever the definition does, but holds only in this process.
        self._definitions = cachetools.LRUCache[bytes, tuple[bytes, Mentions]](_DEFINITIONS_REMEMBERED)
        self._codes = cachetools.LRUCache[bytes, Code](_DEFINITIONS_REMEMBERED)
        self._common = common
        self._common_digest = hashlib.sha256(_LABEL + _listed(common.parts)).digest()

    def hash_parts(self, values: Mapping[str, object]) -> Mentions:
        """The keys are the names under which the user hears of a change."""
        hasher = ValueHasher(functools.partial(self._definition, None))
        digests = {label: hasher.digest_part(label, value) for label, value in values.items()}
        hasher.mentions.parts |= digests
        return hasher.mentions

    def code(self, function: object, fixed: Definitions | None) -> Code:
        # Any definition carries the variables that the script has set in libraries.
        carrier = self._packer.define(function if is_definition(function) else len)
        key = carrier.reference[0] if is_definition(function) else b""
        if known := self._codes.get(key):
            return known
        hasher = ValueHasher(functools.partial(self._definition, fixed))
        digest, mentions = hasher.digest(function), hasher.mentions
        mentions.update(self._hash_library_state(carrier))
        mentions.update(self._common)
        reach = self._reach(mentions)
        settings = self._library_settings(mentions, reach)
        digest = hashlib.sha256(self._common_digest + digest + reach.digest + _listed(settings)).digest()
        code = Code(label_of(function), digest[:DIGEST_BYTES], mentions, reach, mentions.parts | reach.parts | settings)
        if key:
            self._codes[key] = code
        return code

    def call(
        self, code: Code, args: Sequence[object], kwargs: Mapping[str, object], fixed: Definitions | None
    ) -> tuple[bytes, Mentions, ReachedCode]:
        """The call's digest, and the code that it holds and reaches, that of its arguments included."""
        mentions, reach = code.mentions, code.reach
        if SCALARS.issuperset(map(type, args)) and (not kwargs or SCALARS.issuperset(map(type, kwargs.values()))):
            content = marshal.dumps((tuple(args), dict(kwargs)), MARSHAL_VERSION)  # type: ignore[arg-type]
        else:
            hasher = ValueHasher(functools.partial(self._definition, fixed))
            content = hasher.digest_part("the arguments", (tuple(args), tuple(kwargs.items())))
            if hasher.mentions.names or hasher.mentions.parts or hasher.mentions.classes or hasher.mentions.futures:
                mentions = hasher.mentions
                mentions.update(code.mentions)
                reach = self._reach(mentions)
                content += reach.digest + _listed(self._library_settings(mentions, reach))
        return hashlib.blake2b(content, digest_size=DIGEST_BYTES, salt=code.digest).digest(), mentions, reach

    def _reach(self, mentions: Mentions) -> ReachedCode:
        return self._modules.reach(frozenset(mentions.names), frozenset(mentions.words))

    def _library_settings(self, mentions: Mentions, reach: ReachedCode) -> dict[str, bytes]:
        """Those that the code can notice. So a plot's style is no part of a call that does not plot."""
        may_use = functools.partial(self._modules.packages.may_use, frozenset(reach.packages))
        return {
            name: digest
            for (package, name), digest in mentions.library_settings.items()
            if reach.is_dynamic or package in reach.packages or package in sys.stdlib_module_names or may_use(package)
        }

    def _definition(self, fixed: Definitions | None, value: Any) -> tuple[bytes, Mentions] | None:
        """`fixed` holds what a `map` has read, since its calls see each definition as it was then."""
        if fixed and (known := fixed.get(value)):
            return known
        is_module = isinstance(value, ModuleType)
        is_imported_from_user = self._modules.text(value.__name__ if is_module else str(value.__module__))
        if not (is_imported_from_user or (not is_module and travels_by_value(value))):
            return None
        definition = self._packer.define(value)
        if (known := self._definitions.get(definition.reference[0])) is None:
            hasher = ValueHasher()
            digest = hasher.digest(value)
            hasher.mentions.update(self._hash_library_state(definition))
            state_digest = self._hash_module_state(definition, hasher.mentions)
            known = self._definitions[definition.reference[0]] = digest + state_digest, hasher.mentions
        if fixed is not None:
            fixed[value] = known
            if len(fixed) > _DEFINITIONS_REMEMBERED:
                del fixed[next(iter(fixed))]
        return known

    def _hash_library_state(self, definition: Definition) -> Mentions:
        """Of the variables that the script has set in libraries."""
        mentions = Mentions()
        for address, value in definition.module_state.values.items():
            if not self._modules.text(address[0]):
                hasher = ValueHasher(skips_unpicklable=True)
                mentions.library_settings[address[0].partition(".")[0], _dotted(address)] = hasher.digest(value)
                mentions.names |= {dotted for dotted in hasher.mentions.names if self._modules.text(dotted[0])}
        return mentions

    def _hash_module_state(self, definition: Definition, mentions: Mentions) -> bytes:
        """Of the variables of the user's modules that travel with a definition. What they mention joins `mentions`.

        More may travel than the definition can reach, and those of the other modules do not count.
        """
        values, hasher = definition.module_state.values, ValueHasher(skips_unpicklable=True)
        digests: dict[str, bytes] = {}
        waiting = sorted((address for address in values if self._modules.text(address[0])), key=_dotted)
        while waiting:
            reach = self._reach(mentions)
            if not (reached := [address for address in waiting if reach.is_dynamic or address[0] in reach.modules]):
                break
            for address in reached:
                label = VALUE_OF + _dotted(address)
                digests[label] = hasher.digest_part(label, values[address])
            waiting = [address for address in waiting if VALUE_OF + _dotted(address) not in digests]
            mentions.update(hasher.mentions)
        mentions.parts |= digests
        return hashlib.sha256(_listed(digests)).digest()


def _dotted(address: Address) -> str:
    return ".".join(filter(None, map(str, address)))


def _listed(digests: Mapping[str, bytes]) -> bytes:
    return marshal.dumps(sorted(digests.items()), MARSHAL_VERSION)


def label_of(function: object) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    named = function if hasattr(function, "__qualname__") else type(function)
    name = str(named.__qualname__)
    return name if not is_definition(named) or travels_by_value(named) else f"{named.__module__}.{name}"
