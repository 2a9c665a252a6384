from bagflow_agent.execution.footprints.compaction import Compactor
from bagflow_agent.storage.blobs import BlobStore
from bagflow_proto.v1.bag_pb2 import File, Footprint, Result


async def compact_all(tmp_path, all_reads):
    """Returns the bytes that are stored in all, and the reads that each result then stands for."""
    blobs = BlobStore(tmp_path, disposable=True)
    compactor, results = Compactor(blobs), [Result(footprint=Footprint(read=reads)) for reads in all_reads]
    restored = []
    for result in results:
        await compactor.compact(result)
        common = result.footprint.common
        content = blobs.path(common.digest).read_bytes() if common.size_bytes else b""
        restored.append([*result.footprint.read, *Footprint.FromString(content).read])
    return sum(each.ByteSize() for each in results) + sum(each.size_bytes for each in blobs.listing()), restored


def regular(path, mtime_ns=1):
    return File(path=path.encode(), kind=File.KIND_REGULAR, mtime_ns=mtime_ns)


async def test_reads_that_tasks_share_are_stored_once(tmp_path):
    package = [regular(f"package/module{number}.py") for number in range(500)]
    all_reads = [[*package, regular("script", task // 50), regular(f"input{task}")] for task in range(100)]
    stored_bytes, restored = await compact_all(tmp_path, all_reads)
    for reads, found in zip(all_reads, restored, strict=True):
        assert sorted(found, key=lambda file: file.path) == sorted(reads, key=lambda file: file.path)
    assert stored_bytes < 6 * Footprint(read=all_reads[0]).ByteSize()


async def test_a_listing_that_grows_is_not_stored_whole_for_each_task(tmp_path):
    names = [b"sample%05d.txt" % number for number in range(3100)]
    listings = [names[: 3000 + task] for task in range(100)]
    all_reads = [[File(path=b".", kind=File.KIND_DIRECTORY, inline=b"\0".join(listed))] for listed in listings]
    stored_bytes, restored = await compact_all(tmp_path, all_reads)
    assert [sorted(name for part in found for name in part.inline.split(b"\0")) for found in restored] == listings
    assert stored_bytes < 6 * len(all_reads[0][0].inline)
