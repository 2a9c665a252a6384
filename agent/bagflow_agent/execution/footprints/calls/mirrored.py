"""Adds the footprint that a mirror kept to the value of a named Executor's call."""

from pathlib import Path

from bagflow_common.call_usage import encode_mirror_footprint
from bagflow_common.calls.frames import BytesOrFile
from bagflow_proto.v1.bag_pb2 import File, Footprint


class MirroredReads:
    """For one worker. What a failed call read goes with the next success, since the worker may have kept it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._of_failures: dict[bytes, File] = {}

    def attach(self, value: BytesOrFile, footprint: Footprint | None, has_succeeded: bool) -> BytesOrFile:
        """Returns the value with the footprint after it. Raises OSError."""
        if footprint is None:
            return value
        if not has_succeeded:
            self._of_failures.update((file.SerializeToString(), file) for file in footprint.read)
            return value
        footprint.read.extend(self._of_failures.values())
        self._of_failures.clear()
        suffix = encode_mirror_footprint(footprint.SerializeToString())
        if isinstance(value, bytes):
            return value + suffix
        with open(self._folder / value, "ab") as file:
            file.write(suffix)
        return value
