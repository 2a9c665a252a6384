"""What an agent remembers of its mesh."""

import pytest

from bagflow_common.known_mesh import KnownMesh


@pytest.mark.parametrize(
    ("join", "peers"), [([], ["b:1", "c:1"]), (["a:1"], ["b:1", "c:1"]), (["c:1"], ["b:1", "c:1"]), (["z:1"], [])]
)
def test_peers_are_remembered_unless_it_is_told_to_join_elsewhere(tmp_path, join, peers):
    KnownMesh(seeds=["a:1"], addresses=["b:1", "c:1"]).save(tmp_path)
    assert KnownMesh.load(tmp_path, join).addresses == peers


@pytest.mark.parametrize("content", [b"", b"\0\xff", b"[]", b"{}", b'{"seeds": 1, "addresses": 2}'])
def test_a_damaged_file_is_taken_for_an_empty_one(tmp_path, content):
    (tmp_path / "mesh.json").write_bytes(content)
    assert KnownMesh.load(tmp_path, []) == KnownMesh()
