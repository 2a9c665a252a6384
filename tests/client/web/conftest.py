import contextlib

import pytest
from playwright.sync_api import expect

from support.harness import PATIENCE_S, Mesh
from support.isolation import require_namespaces, with_hidden
from support.pages import WebServer, chromium


@pytest.fixture(scope="session")
def two_sites(tmp_path_factory):
    """The agent `home` has no slots, and `away` has two but lacks the directory. Tests leave them idle."""
    require_namespaces()
    with contextlib.closing(Mesh(tmp_path_factory.mktemp("web"))) as mesh:
        (mesh.root / "rtt.csv").write_text(",lab,cloud\nlab,0.5,20\ncloud,20,0.5\n")
        delay = "--emulate-rtt", mesh.root / "rtt.csv"
        mesh.start("--label", "site=lab", *delay, name="home", slots=0)
        mesh.start("--label", "site=cloud", *delay, name="away", slots=2, prefix=with_hidden(mesh.cwd, []))
        yield mesh


@pytest.fixture(scope="session")
def server(two_sites):
    server = WebServer(two_sites)
    yield server
    assert len(server.stop().splitlines()) == 1, "it has logged an error"
    assert server.process.returncode == 0


# Playwright runs an event loop in this thread, which must be gone before a test of asyncio starts.
@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=1000 * PATIENCE_S)
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """A script's error, or anything that the page's policy had to block, fails the test."""
    with browser.new_context(viewport={"width": 1280, "height": 800}, reduced_motion="reduce") as context:
        context.set_default_timeout(1000 * PATIENCE_S)
        page, complaints = context.new_page(), []
        page.on("pageerror", complaints.append)
        page.on("console", lambda message: "Content Security" in message.text and complaints.append(message.text))
        yield page
        assert complaints == []
