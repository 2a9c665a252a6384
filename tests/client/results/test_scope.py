"""The client writes only under the bag's directory and the paths that the user named."""

import os

import pytest

from client.results.by_hand import Bag, result, tree


@pytest.fixture
def data(tmp_path):
    Bag(tmp_path / "data").put(**{"ref.fa": "R", "other": "O", "out__old": ""})
    return tmp_path / "data"


@pytest.mark.parametrize(
    ("line", "value", "path"),
    [
        ("bwa index {}", "DATA/ref.fa", "ref.fa.bwt"),
        ("sort {} > {.}.sorted", "../data/ref.fa", "ref.sorted"),
        ("touch {//}/new", "DATA/ref.fa", "new"),
        ("model --out=DATA/out", "x", "out/deep/new"),
        ("cc -oDATA/new", "x", "new"),
        ("echo >DATA/out/{}", "a b", "out/a b"),
        ("for i in 1 2; do echo > DATA/$i.txt; done", "x", "2.txt"),
        ("gzip DATA/*.fa", "x", "ref.fa.gz"),
        ("""python -c "open('DATA/new', 'w')" """, "x", "new"),
        ("echo > link/{}", "new", "out/new"),
    ],
)
async def test_a_named_path_may_be_written_and_no_other(bag, data, line, value, path):
    (bag.home / "link").symlink_to(data / "out")
    bag = Bag(bag.home, line.replace("DATA", str(data)), [value.replace("DATA", str(data))])
    assert not (await bag.apply(result(1, bag.write(data / path, "new")))).error
    assert (data / path).read_text() == "new"
    assert "does not name it" in (await bag.apply(result(2, bag.write(data.parent / "unnamed", "new")))).error
    assert not (data.parent / "unnamed").exists()


async def test_nothing_unnamed_is_written_moved_changed_or_deleted(bag, data):
    (bag.home / "link").symlink_to(data)
    bag, before = Bag(bag.home, f"cat {data}/ref.fa | tr / _ # {{}}", ["x"]), tree(data)
    changes = [
        bag.write("../data/other", "1"),
        bag.write(data / "new", "2"),
        bag.write("link/other", "3"),
        bag.append("a/../../data/other", "4"),
        bag.delete(data / "other"),
        bag.delete("link/other"),
        bag.move(data / "other", "taken"),
        bag.move("link/other", "taken"),
        bag.move(data / "other", data / "other", mode=0o777),
    ]
    outcome = await bag.apply(*(result(task, change) for task, change in enumerate(changes, 1)))
    assert all(each.error() for each in outcome.outcomes)
    assert (tree(data), (data / "other").stat().st_mode & 0o111) == (before, 0)
    assert sorted(tree(bag.home).values()) == [f"-> {data}", "1", "2", "3", "4"]


async def test_a_link_that_a_task_made_names_nothing(bag, data):
    bag, before = Bag(bag.home, "echo > out/{}", ["new"]), tree(data)
    assert (await bag.apply(result(1, bag.link("out", data), bag.write("out/new", "1")))).error
    assert (await bag.apply(result(2, bag.write("out/new", "2")))).error
    assert (await bag.apply(result(3, bag.write(data / "new", "3")))).error
    assert tree(data) == before


async def test_a_directory_that_becomes_a_link_while_files_are_fetched_is_not_followed(bag, data):
    async def chunks(*arguments, fetch=bag.chunks):
        (bag.home / "d").symlink_to(data)
        async for chunk in fetch(*arguments):
            yield chunk

    bag.chunks, before = chunks, tree(data)
    assert "in its way" in (await bag.apply(result(1, bag.write("d/new", "text", large=True)))).error
    assert (tree(data), (bag.home / "bagflow-b-1/d/new").read_text()) == (before, "text")


@pytest.mark.parametrize("path", ["", "nul\0", ".", "..", "/", "x" * 300])
async def test_a_path_that_can_name_no_file_is_an_error(bag, path):
    assert (await bag.apply(result(1, bag.write(path, "text")))).error
    assert all(name.startswith("bagflow-b-1") for name in os.listdir(bag.home))
