"""Files between real agents that share no directory."""

import hashlib
import os
import random
import shutil
import sys
from pathlib import Path

from PIL import Image

from support.harness import wait_until
from support.isolation import isolated, with_hidden

EXAMPLE = Path(__file__).parents[4] / "examples" / "thumbnails.py"
MB = 10**6


def fetched_bytes(mesh):
    return {peer["name"]: peer["fetched_bytes"] for peer in mesh.json("peers")}


@isolated()
def test_the_image_example(mesh):
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    mesh.start_many(2, prefix=with_hidden(mesh.cwd, []), env=path)
    shutil.copy(EXAMPLE, mesh.cwd)
    (mesh.cwd / "photos").mkdir()
    photos = [f"photos/{number}.png" for number in range(4)]
    for photo in photos:
        Image.effect_noise((512, 384), 50).save(mesh.cwd / photo)
    mesh.run("run", "--input", "{}", "--output", "small/{/}", "./thumbnails.py", "{}", "small/{/}", ":::", *photos)
    assert [Image.open(mesh.cwd / "small" / f"{number}.png").size for number in range(4)] == [(256, 192)] * 4


@isolated()
def test_a_second_bag_fetches_no_shared_input_again(mesh):
    mesh.start_many(4, prefix=with_hidden(mesh.cwd, []))
    (mesh.cwd / "model").write_bytes(random.Random(1).randbytes(3 * MB))

    def runs_everywhere():
        line = "sleep 0.1; echo $BAGFLOW_AGENT $(wc -c < model) # {}"
        lines = set(mesh.run("run", "--input", "model", "--range", "1-12", line).stdout.splitlines())
        return lines == {f"a{number} {3 * MB}" for number in range(1, 5)}

    wait_until(runs_everywhere)
    wait_until(runs_everywhere)
    assert fetched_bytes(mesh) == {"a1": 0, "a2": 3 * MB, "a3": 3 * MB, "a4": 3 * MB}


@isolated()
def test_an_output_stays_where_it_was_made_for_the_next_bag_until_its_own_is_forgotten(mesh):
    mesh.start_many(3, slots=0)
    worker = mesh.start("--no-listen", prefix=with_hidden(mesh.cwd, []))
    mesh.run("run", "--name", "first", "--output", "{}", f"head -c {MB} /dev/urandom > {{}}", ":::", *"abc")
    mesh.run("run", "sleep", ":::", "2.5")  # the collector has had two turns
    assert mesh.run("run", "--input", "{}", "wc -c < {}", ":::", *"ab").stdout.split() == [str(MB)] * 2
    assert fetched_bytes(mesh)[worker.name] == 0
    # The two that tasks have read may stay in the cache.
    unread = worker.state_dir / "blobs" / hashlib.sha256((mesh.cwd / "c").read_bytes()).hexdigest()
    assert unread.exists()
    mesh.run("forget", "first")
    wait_until(lambda: not unread.exists(), "the output to go")
