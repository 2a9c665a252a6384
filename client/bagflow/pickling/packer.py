"""Turns calls into tasks, so that whatever many calls share travels once.

`bagflow_common.calls.loading.unpacking` describes the format and reads it.
"""

import hashlib
import io
import logging
import operator
import pickle
import sys
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from types import ModuleType

import cloudpickle

from bagflow.pickling.bindings import Bindings, is_definition, share_state
from bagflow.pickling.checksums import checksum, combine, tag
from bagflow.pickling.paths import paths_in
from bagflow.pickling.pickler import SHARE_ARGUMENTS_FROM_BYTES, SPAWNED_MAIN, CallPickler, Reduced
from bagflow.pickling.pickler import Parents as Parents
from bagflow.pickling.state.code import UserCode
from bagflow.pickling.state.libraries import library_use
from bagflow.pickling.state.snapshot import GlobalIndex, ModuleState
from bagflow_common.calls.encryption import CHUNK_BYTES, Cipher
from bagflow_common.calls.frames import BytesOrFile
from bagflow_common.calls.loading.unpacking import SCALARS, Pickled, load_definition, load_member
from bagflow_proto.limits import KIB, MAX_INLINE_BYTES

# A blob costs a round trip and a file on each agent. So something of middling size rides inside
# the first task that uses it, and becomes a blob only once it is seen again.
SHARE_MAPPED_FUNCTION_FROM_BYTES = 256
SHARE_DEFINITIONS_FROM_BYTES = 1 * KIB
_MAX_REMEMBERED_BLOBS = 4096
_MAX_MAP_DEFINITIONS = 256
# After so long spent on finding large globals unchanged, the user is told how to spare that.
_ADVISE_AFTER_S = 10.0
_SLOW_DEFINITION_S = 0.005

_log = logging.getLogger("bagflow")


@dataclass(slots=True, eq=False)
class SharedBlob:
    """A blob as agents store it. Its data are dropped once the bag holds them."""

    plain_digest: bytes
    digest: bytes
    size_bytes: int
    data: bytes | None
    paths: Sequence[bytes] = ()  # that it names


Packed = tuple[bytes, Sequence[SharedBlob]]


@dataclass(slots=True)
class Definition:
    """A pickled function or class, with the variables of imported modules that it can reach."""

    reference: tuple[bytes, Pickled]
    blobs: Sequence[SharedBlob]
    bindings: Bindings
    module_state: ModuleState
    state_blobs: Sequence[SharedBlob]  # those of `blobs` that hold the variables' values
    is_reusable: bool


@dataclass(slots=True)
class MapDefinitions:
    """What the calls of one `map` share is read once."""

    function: Definition | None = None
    others: dict[object, Definition] = field(default_factory=dict)  # the least recently used comes first


class Inherited(tuple[object, ...]):
    """An initializer's arguments, which under a fork are not copies and may be locks or shared memory."""


class Packer:
    """Packs the calls of one bag, from any thread."""

    def __init__(self, cipher: Cipher | None = None, *, uses_blobs: bool = True) -> None:
        self._uses_blobs = uses_blobs
        self.cipher = cipher or Cipher()
        self._lock = threading.Lock()
        self._blobs: OrderedDict[bytes, SharedBlob | None] = OrderedDict()  # None: seen once, and sent inline
        self._definitions: weakref.WeakKeyDictionary[object, Definition] = weakref.WeakKeyDictionary()
        self._kept_alive: dict[int, object] = {}  # classes that results refer to, and what workers share
        self._user_code = UserCode()
        self._large_positions: list[int] = []
        self._repickling_s = 0.0
        if (script := sys.modules["__main__"]).__name__ == SPAWNED_MAIN:
            cloudpickle.register_pickle_by_value(script)

    def pack(
        self,
        function: object,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        mapped: MapDefinitions | None = None,
        parents: Parents | None = None,
    ) -> Packed:
        """Given `parents`, which is empty, the futures among the arguments go there and stand for their results."""
        ready = mapped and mapped.function
        plain = SCALARS.issuperset(map(type, args)) and (not kwargs or SCALARS.issuperset(map(type, kwargs.values())))
        if plain and (ready or is_definition(function)):
            definition = ready or self.define(function)
            payload = pickle.dumps((definition.reference, args, kwargs))
            if len(payload) < SHARE_ARGUMENTS_FROM_BYTES:
                return payload, definition.blobs
        elif parents is not None and (ready or is_definition(function)):
            if (blanked := _without_futures((*args, *kwargs.values()) if kwargs else args, parents)) is not None:
                definition = ready or self.define(function)
                keywords = kwargs and dict(zip(kwargs, blanked[len(args) :], strict=True))
                payload = pickle.dumps((definition.reference, blanked[: len(args)], keywords))
                if len(payload) < SHARE_ARGUMENTS_FROM_BYTES:
                    return payload, definition.blobs
            parents.clear()
        values = [function, *args, *kwargs.values()]
        return self._pack_objects(values, tuple(kwargs), mapped, type(args) is Inherited, parents)

    def share(self, data: bytes, blobs: list[SharedBlob]) -> str:
        """Adds a blob of the data to `blobs`, and returns its digest in hexadecimal."""
        self._place_in_blobs([data], [], 0, blobs, share_at_once=True)
        return blobs[-1].digest.hex()

    def _pack_objects(
        self,
        values: list[object],
        keywords: tuple[str, ...],
        mapped: MapDefinitions | None,
        inherits: bool,
        parents: Parents | None,
    ) -> Packed:
        function = values[0]
        ready = mapped.function if mapped and is_definition(function) else None
        used: dict[object, Definition] = {function: ready} if ready else {}

        def refer(member: object) -> tuple[object, ...]:
            if member not in used:
                used[member] = self._define_once(member, mapped)
            return load_definition, used[member].reference

        positions, pickles, buffers = self._pickle_values(values, refer, inherits, parents)
        if len(used) > 1 and share_state(definition.bindings for definition in used.values()):
            # Apart, each would have its own copy of the globals, and miss what the others did to them.
            members = tuple(used)
            is_new = mapped is None or members not in mapped.others
            # Once the script has moved on, only the function as `map` read it is right.
            if not (ready and is_new and self.define(function).reference[0] != ready.reference[0]):
                joint = self._define_once(members, mapped)
                indexes = {member: index for index, member in enumerate(members)}
                positions, pickles, buffers = self._pickle_values(
                    values,
                    lambda each: (load_member, (*joint.reference, indexes[each])) if each in indexes else refer(each),
                    inherits,
                    parents,
                )
                used = {member: each for member, each in used.items() if member not in indexes} | {members: joint}
        blobs = [blob for definition in used.values() for blob in definition.blobs]
        parts = self._place_in_blobs(pickles, buffers, SHARE_ARGUMENTS_FROM_BYTES, blobs)
        return pickle.dumps((None, parts, (positions, keywords))), blobs

    def _pickle_values(
        self,
        values: list[object],
        refer: Callable[[object], tuple[object, ...]],
        inherits: bool,
        parents: Parents | None,
    ) -> tuple[list[int], list[bytes], list[memoryview]]:
        if is_definition(values[0]):
            values = [Reduced(refer(values[0])), *values[1:]]
        elif library_use(self._user_code).variables:  # only a definition carries them, and any will do
            values = [Reduced((operator.getitem, ((Reduced(refer(len)), values[0]), 1))), *values[1:]]
        # A pickle's bytes depend on what the memo already holds, so large values go first: then they
        # come out the same beside any other arguments. The last call tells which they are likely to be.
        large = [position for position in self._large_positions if position < len(values)]
        for _ in range(2):
            positions = list(dict.fromkeys([*large, *range(len(values))]))
            pickler = CallPickler(self._user_code.owns, refer=refer, inherits=inherits, parents=parents)
            pickles = [pickler.next_pickle(values[position]) for position in positions]
            sizes = zip(positions, map(len, pickles), strict=True)
            large = sorted(position for position, size in sizes if size >= SHARE_ARGUMENTS_FROM_BYTES)
            if large == positions[: len(large)]:
                break
        self._large_positions = large
        self._keep_alive(pickler.shared)
        return positions, pickles, pickler.buffers

    def _define_once(self, member: object, mapped: MapDefinitions | None) -> Definition:
        if mapped is None:
            return self.define(member)
        if definition := mapped.others.pop(member, None):
            key, parts = definition.reference
            if any(map(_awaits_sharing, (*parts[0], *parts[1]))):
                blobs = list(definition.blobs)  # it rode inside the first call, and has now been seen again
                parts = self._place_in_blobs(*parts, SHARE_DEFINITIONS_FROM_BYTES, blobs, share_at_once=True)
                definition = replace(definition, reference=(key, parts), blobs=blobs, is_reusable=False)
        mapped.others[member] = definition = definition or self.define(member)
        if len(mapped.others) > _MAX_MAP_DEFINITIONS:
            del mapped.others[next(iter(mapped.others))]
        return definition

    def define(self, function: object, *, for_many_calls: bool = False) -> Definition:
        """A callable, or a tuple of functions and classes, as it is now."""
        keeps = is_definition(function) or isinstance(function, ModuleType) or type(function) is tuple
        is_remembered = keeps and type(function) is not tuple and not for_many_calls
        known = self._definitions.get(function) if is_remembered else None
        began_at = time.monotonic()
        is_state_known = known and known.bindings.are_unchanged() and known.module_state.is_unchanged()
        if known and known.is_reusable and is_state_known:
            self._note_repickling(function, time.monotonic() - began_at)
            return known
        global_index = GlobalIndex(self._user_code)
        pickler = CallPickler(
            self._user_code.owns,
            find_global=global_index.find if self._user_code.modules() else None,
            library_objects=library_use(self._user_code).objects,
        )
        pickled = pickler.next_pickle(function)
        if isinstance(function, ModuleType):
            pickler.imported.append(function)
        if known and is_state_known and known.module_state.is_of(pickler):
            state, state_blobs = known.module_state, known.state_blobs
        else:
            state, state_blobs = self._read_modules(global_index, pickler)
        self._keep_alive([*pickler.classes, *pickler.shared, *state.shared])
        blobs = list(state_blobs)
        share_from_bytes = SHARE_MAPPED_FUNCTION_FROM_BYTES if for_many_calls else SHARE_DEFINITIONS_FROM_BYTES
        parts = self._place_in_blobs(
            [pickled], [*pickler.buffers, state.pickled], share_from_bytes, blobs, for_many_calls
        )
        key = hashlib.sha256(pickled)
        plain_digests = {blob.digest.hex(): blob.plain_digest for blob in blobs}
        for content in parts[1]:
            key.update(plain_digests[content] if isinstance(content, str) else checksum(content))

        bindings = Bindings(pickler.functions, pickler.classes)
        may_change = not keeps or bindings.may_change_in_place()
        awaits_sharing = any(map(_awaits_sharing, (parts[0][0], parts[1][-1])))
        reference = (key.digest()[:12] if keeps else b"", parts)
        definition = Definition(
            reference, blobs, bindings, state, state_blobs, is_reusable=not (may_change or awaits_sharing)
        )
        if is_remembered:
            self._definitions[function] = definition
        if known and known.reference[0] == reference[0]:
            self._note_repickling(function, time.monotonic() - began_at)
        return definition

    def _read_modules(
        self, global_index: GlobalIndex, definition: CallPickler
    ) -> tuple[ModuleState, Sequence[SharedBlob]]:
        blobs: list[SharedBlob] = []

        def place(pickles: Sequence[bytes], buffers: Sequence[memoryview]) -> Pickled:
            return self._place_in_blobs(pickles, buffers, SHARE_ARGUMENTS_FROM_BYTES, blobs, share_at_once=True)

        return ModuleState(self._user_code, global_index, definition, place), blobs

    def _keep_alive(self, objects: Sequence[object]) -> None:
        for each in objects:
            self._kept_alive[id(each)] = each

    def _note_repickling(self, function: object, seconds: float) -> None:
        if seconds >= _SLOW_DEFINITION_S and self._repickling_s < _ADVISE_AFTER_S:
            self._repickling_s += seconds
            if self._repickling_s >= _ADVISE_AFTER_S:
                _log.warning(
                    "bagflow: each submit takes %.0f ms to see whether the globals of %s have changed;"
                    " `map` looks only once, and so does an initializer that sets them",
                    1000 * seconds,
                    getattr(function, "__qualname__", function),
                )

    def _place_in_blobs(
        self,
        pickles: Sequence[BytesOrFile],
        buffers: Sequence[BytesOrFile | memoryview],
        share_from_bytes: int,
        blobs: list[SharedBlob],
        share_at_once: bool = False,
    ) -> Pickled:
        def place(data: BytesOrFile | memoryview) -> BytesOrFile:
            if isinstance(data, str):
                return data
            blob = self._share(data, share_at_once) if len(data) >= share_from_bytes and self._uses_blobs else None
            if blob is None:
                return bytes(data)
            blobs.append(blob)
            return blob.digest.hex()

        return tuple(map(place, pickles)), tuple(map(place, buffers))

    def _share(self, data: bytes | memoryview, at_once: bool) -> SharedBlob | None:
        digest = checksum(data)
        with self._lock:
            at_once = at_once or digest in self._blobs or len(data) > MAX_INLINE_BYTES
            blob = self._blobs.pop(digest, None)
            if blob is None and at_once:
                blob = self._encrypt(memoryview(data))
                blob.paths = paths_in(data) if isinstance(data, bytes) else ()
                digest = blob.plain_digest
            self._blobs[digest] = blob
            if len(self._blobs) > _MAX_REMEMBERED_BLOBS:
                self._blobs.popitem(last=False)
        return blob

    def _encrypt(self, data: memoryview) -> SharedBlob:
        tags = []

        def chunks() -> Iterator[bytes]:
            for start in range(0, len(data), CHUNK_BYTES):
                # Another thread may be writing to the array, so only a copy has a digest that holds.
                chunk = bytes(data[start : start + CHUNK_BYTES])
                tags.append(tag(chunk))
                yield chunk

        stream = io.BytesIO()
        stream.writelines(self.cipher.encrypt_chunks(chunks()))
        encrypted = stream.getvalue()
        return SharedBlob(combine(tags), hashlib.sha256(encrypted).digest(), len(encrypted), encrypted)


def _without_futures(values: Sequence[object], parents: Parents) -> list[object] | None:
    """An ellipsis takes the place of each future. None unless those are distinct, and the rest are scalars."""
    blanked: list[object] = []
    for value in values:
        if type(value) in SCALARS:
            blanked.append(value)
        elif issubclass(type(value), Future) and value not in parents:
            parents[value] = len(parents)
            blanked.append(...)
        else:
            return None
    return blanked


def _awaits_sharing(content: BytesOrFile) -> bool:
    return isinstance(content, bytes) and len(content) >= SHARE_DEFINITIONS_FROM_BYTES
