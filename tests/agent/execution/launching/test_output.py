"""Keeping what tasks print."""

import hashlib
import sys

import psutil

from bagflow_proto import limits
from bagflow_proto.v1.bag_pb2 import TASK_STATE_FAILED, TASK_STATE_SUCCEEDED
from support.isolation import isolated, mount_tmpfs


async def test_output_is_inline_up_to_the_limit_and_stored_beyond_it(rig):
    spec = rig.spec("head -c {} /dev/zero; head -c {} /dev/zero | tr '\\0' e >&2")
    size = limits.MAX_INLINE_BYTES
    small = await rig.result(spec, str(size))
    assert (small.stdout.inline, small.stdout.HasField("blob")) == (bytes(size), False)
    large = await rig.result(spec, str(size + 1))
    assert not large.stdout.inline
    assert (rig.content(large.stdout.blob), rig.content(large.stderr.blob)) == (bytes(size + 1), b"e" * (size + 1))
    assert not (await rig.result(spec, "0")).HasField("stdout")
    assert list(rig.work_dir.iterdir()) == []


async def test_large_output_takes_no_memory(rig):
    size = 200_000_000
    result = await rig.result(rig.spec("head -c {} /dev/zero; grep VmHWM /proc/$PPID/status >&2"), str(size))
    assert result.stdout.blob.size_bytes == size
    assert result.stdout.blob.digest == hashlib.sha256(bytes(size)).digest()
    assert int(result.stderr.inline.split()[1]) * 1024 < size / 5
    rig.blobs.path(result.stdout.blob.digest).unlink()


async def test_endless_output_is_truncated_and_the_result_says_so(rig, monkeypatch):
    monkeypatch.setattr(limits, "MAX_OUTPUT_BYTES", 1_000_000)
    result = await rig.result(rig.spec("yes"))
    assert result.state == TASK_STATE_FAILED
    assert "standard output was truncated at the limit of 1,000,000 bytes" in result.error
    assert rig.content(result.stdout.blob) == b"x\n" * 500_000


async def test_writing_to_dev_stderr_erases_nothing(rig):
    result = await rig.result(rig.spec("echo a >&2; echo {} > /dev/stderr"))
    assert result.stderr.inline == b"a\nx\n"


async def test_a_task_cannot_leave_its_output_non_blocking_for_the_next(rig):
    spec = rig.spec(sys.executable, "-Sc", "import os; print(os.get_blocking(1)); os.set_blocking(1, False)")
    assert [(await rig.result(spec)).stdout.inline for _ in range(2)] == [b"True\n"] * 2


async def test_output_of_a_process_substitution_is_not_cut_short(rig):
    result = await rig.result(rig.spec("echo {} > >(sleep 0.3; cat)"))
    assert (result.state, result.stdout.inline, result.error) == (TASK_STATE_SUCCEEDED, b"x\n", "")


@isolated()
async def test_a_full_disk_fails_only_the_task_that_filled_it(rig):
    mount_tmpfs(rig.state, "2m")
    spec = rig.spec("head -c {} /dev/zero; true")
    earlier = await rig.result(spec, "500000")
    result = await rig.result(spec, "5000000")
    assert result.state == TASK_STATE_FAILED
    assert f"{rig.work_dir}: No space left on device" in result.error
    assert "truncated" in result.error
    assert rig.content(earlier.stdout.blob) == bytes(500_000)
    assert psutil.disk_usage(str(rig.state)).used < 600_000
    assert (await rig.result(spec, "600000")).state == TASK_STATE_SUCCEEDED
