"""Who may use `bagflow web`, and how it answers addresses and options that are wrong."""

import functools
import http.server
import threading

import psutil
import pytest

from support.harness import free_port


@pytest.fixture(scope="module")
def bag(two_sites):
    bag = two_sites.submit("echo", ":::", "private")
    two_sites.run("wait", bag)
    yield bag
    assert two_sites.json("status", bag)[0]["succeeded"] == 1  # nothing has forgotten it


def test_it_listens_on_loopback_alone(server):
    sockets = psutil.Process(server.process.pid).net_connections()
    assert [it.laddr for it in sockets if it.status == psutil.CONN_LISTEN] == [("127.0.0.1", server.address.port)]


@pytest.mark.parametrize("query", ["", "?token=", "?token=wrong", "?token=%C3%A9%FF"])
def test_every_address_needs_the_token(server, bag, query):
    paths = ["/", "/static/page.js", "/nowhere", f"/bags/{bag}", f"/bags/{bag}/tasks/1/stdout"]
    for method, path in [*(("GET", path) for path in paths), ("POST", f"/bags/{bag}/forget")]:
        response = server.request(method, path + query)
        assert response.status == 403 and b"needs its token" in response.body
        assert server.token.encode() not in response.body


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "other.example"},
        {"Host": "localhost.other.example", "Origin": "http://localhost.other.example"},
        {"Origin": "http://other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
        {"Sec-Fetch-Site": "cross-site"},
    ],
    ids=str,
)
def test_the_token_is_not_enough_under_another_name_or_from_another_site(server, bag, headers):
    assert server.request("POST", server.target(f"/bags/{bag}/forget"), headers).status == 403
    assert server.request("GET", server.target("/"), headers).status == 403


def test_a_forwarded_port_is_served_with_a_strict_policy_and_no_cookie(server):
    response = server.request("GET", server.target("/"), {"Host": "localhost:9", "Origin": "http://localhost:9"})
    assert response.status == 200 and response.getheader("Set-Cookie") is None
    assert response.getheader("Content-Security-Policy").startswith("default-src 'none'; script-src 'self';")


def test_a_page_on_another_port_can_neither_act_nor_frame(browser, server, bag, tmp_path):
    action = server.url(f"/bags/{bag}/forget")
    (tmp_path / "index.html").write_text(
        f'<iframe src="{server.url(f"/bags/{bag}")}"></iframe><form method="post" action="{action}"><button>Go</button>'
    )
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as other, browser.new_page() as page:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{other.server_port}/")
        other.shutdown()
        assert "private" not in page.frames[1].content()
        with page.expect_response(action) as answer:
            page.get_by_role("button").click()
        assert answer.value.status == 403


def test_odd_addresses_get_an_answer_and_change_nothing(server, bag):
    for path, query, status in [
        (f"/bags/{bag}/forget", {}, 404),
        (f"/bags/{bag}/tasks/0", {}, 404),
        (f"/bags/{bag}/tasks/999999999", {}, 404),
        (f"/bags/{bag}/tasks/1/files/99", {}, 404),
        ("/bags/%00%FF", {}, 404),
        ("/static/..%2Fguard.py", {}, 404),
        ("/agent", {"name": "nobody"}, 404),
        ("/", {"first": "-1", "q": b"\xff\0"}, 200),
        ("/bags", {"first": "9" * 5000}, 200),
        (f"/bags/{bag}", {"first": "9" * 20, "state": "odd", "q": "名" * 500}, 200),
    ]:
        response = server.request("GET", server.target(path, **query))
        assert response.status == status and b'class="notice" id="error"' not in response.body, path
    assert server.request("POST", server.target("/bags/last/forget")).status == 404


def test_a_wrong_option_is_named(two_sites, server):
    for arguments, status, cause in [
        (["--listen", server.address.netloc], 2, "Address already in use"),
        (["--listen", "127.0.0.1:port"], 2, "--listen"),
        (["--connect", f"127.0.0.1:{free_port()}"], 3, "nothing listens there"),
    ]:
        ended = two_sites.run("web", *arguments, status=status)
        assert cause in ended.stderr and "Traceback" not in ended.stderr and not ended.stdout
