def test_ranks_stay_on_the_site_that_they_fill_best(mesh):
    for name, site in [("a1", "a"), ("b1", "b"), ("a2", "a"), ("b2", "b"), ("a3", "a")]:
        mesh.start("--label", f"site={site}", "--label", "uplink=10M", name=name)
    mesh.wait_for_peers(5)
    options = "--ranks", "2", "--pattern", "all-to-all", "--traffic", "1M"
    seen = mesh.root / "seen"
    mesh.run("run", *options, f"echo $BAGFLOW_AGENT >> {seen} # {{}}", ":::", "x")
    assert sorted(seen.read_text().split()) == ["b1", "b2"]
