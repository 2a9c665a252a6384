def test_ranks_stay_on_the_site_that_they_fill_best(mesh):
    for name, site in [("a1", "a"), ("b1", "b"), ("a2", "a"), ("b2", "b"), ("a3", "a")]:
        mesh.start("--label", f"site={site}", "--label", "uplink=10M", name=name)
    mesh.wait_for_peers(5)
    options = "--ranks", "2", "--pattern", "all-to-all", "--traffic", "1M"
    seen = mesh.root / "seen"
    mesh.run("run", *options, f"echo $BAGFLOW_AGENT >> {seen} # {{}}", ":::", "x")
    assert sorted(seen.read_text().split()) == ["b1", "b2"]


def test_an_agent_refuses_a_point_outside_its_torus(mesh):
    refusal = mesh.run(
        "agent", "--label", "torus=5,0,0", "--label", "torus-size=5,5,4", "--listen", "127.0.0.1:0", status=2
    )
    assert "counting from 0" in refusal.stderr and "Traceback" not in refusal.stderr
