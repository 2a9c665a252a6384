from support.harness import wait_until
from support.machines import start_away


def test_a_bag_that_waits_for_its_submitter_holds_up_no_other(mesh):
    start_away(mesh, 1, slots=0)
    (mesh.cwd / "s.sh").write_text('cat ".hidden$1"')
    (mesh.cwd / ".hidden1").write_text("late")
    bag = mesh.submit("sh", "s.sh", ":::", "1")
    start_away(mesh, 1, slots=1)
    wait_until(lambda: ".hidden1" in mesh.run("explain", bag).stdout, "the task to wait")
    assert mesh.run("run", "echo", ":::", "other").stdout == "other\n"
    mesh.run("wait", bag)
    assert mesh.run("output", bag).stdout == "late"
