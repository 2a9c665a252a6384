"""The looking commands that tests/client/cli does not try on a bag that was cancelled before any task started."""

import bagflow


def test_explain_follow_top_and_report(standing_mesh, tmp_path):
    bag = standing_mesh.submit("--cores", 64, "echo", ":::", "a", "b")
    standing_mesh.run("cancel", bag)
    assert "cancelled" in standing_mesh.run("explain", bag).stdout
    (task,) = standing_mesh.json("explain", bag, 1)
    assert (task["state"], task["agent"]) == ("cancelled", None)
    assert standing_mesh.run("output", "--follow", bag).stdout == ""
    assert "Traceback" not in standing_mesh.run("top").stderr
    with bagflow.Client(standing_mesh.address, key_file=standing_mesh.key_file) as client:
        client.bag(bag).report(tmp_path / "bag.html")
    assert "No task of this bag has run" in (tmp_path / "bag.html").read_text()
