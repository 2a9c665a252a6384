"""Looks at this machine's files, to compare them with a footprint. Everything here blocks."""

import os
from pathlib import Path

from bagflow_common.files.digests import file_digest, tail_digest
from bagflow_common.files.mounts import is_on_network
from bagflow_common.files.paths import is_within
from bagflow_proto.limits import BATCH_BYTES
from bagflow_proto.v1.probe_pb2 import Probe, Probes, Reading, Readings

_network_devices: dict[int, bool] = {}


def read_all(probes: Probes) -> Readings:
    readings, size_bytes = Readings(host=os.uname().nodename), 0
    for probe in probes.probes:
        readings.readings.append(reading := read(probes.directory, probe))
        if (size_bytes := size_bytes + len(reading.data)) >= BATCH_BYTES:
            break
    return readings


def read(directory: bytes, probe: Probe) -> Reading:
    path = os.path.join(directory, probe.path)
    try:
        match probe.kind:
            case Probe.KIND_NAMES:
                return Reading(is_found=True, data=b"\0".join(os.listdir(path)))
            case Probe.KIND_TARGET:
                return Reading(is_found=True, data=os.readlink(path))
            case Probe.KIND_DIGEST:
                return Reading(is_found=True, data=file_digest(path))
            case Probe.KIND_TAIL_DIGEST:
                return Reading(is_found=True, data=tail_digest(path, probe.size_bytes))
            case Probe.KIND_TEXT:
                with open(path, "rb") as file:
                    return Reading(is_found=True, data=file.read(BATCH_BYTES))
            case Probe.KIND_IS_SHARED:
                return Reading(is_found=_is_shared(directory, path))
        status = os.stat(path)
    except (OSError, ValueError):
        return Reading()
    return Reading(
        is_found=True,
        mode=status.st_mode,
        size_bytes=status.st_size,
        mtime_ns=status.st_mtime_ns,
        ctime_ns=status.st_ctime_ns,
    )


def _is_shared(directory: bytes, path: bytes) -> bool:
    """A missing path is judged by the nearest folder above it."""
    path = os.path.realpath(path)
    if is_within(path, os.path.realpath(directory)):
        return True
    while not os.path.exists(path):
        path = os.path.dirname(path)
    if (device := os.stat(path).st_dev) not in _network_devices:
        _network_devices[device] = is_on_network(Path(os.fsdecode(path)))
    return _network_devices[device]
