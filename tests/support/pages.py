"""The page of `bagflow web`, and a real browser to look at pages with."""

import contextlib
import http.client
import shutil
from urllib.parse import urlencode, urlsplit

from playwright.sync_api import sync_playwright

from support.harness import PATIENCE_S
from support.isolation import require


@contextlib.contextmanager
def chromium():
    require(shutil.which("chromium"), "chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


class WebServer:
    """One `bagflow web` process, which ends with its mesh."""

    def __init__(self, mesh, *options, **keywords):
        self.process = mesh.spawn("web", *options, **keywords)
        self.address = urlsplit(self.process.stdout.readline().strip())
        assert self.address.port, self.process.stderr.read()
        self.origin = f"http://{self.address.netloc}"
        self.token = self.address.query.removeprefix("token=")

    def target(self, path, **query):
        return f"{path}?{urlencode({'token': self.token} | query)}"

    def url(self, path, **query):
        return self.origin + self.target(path, **query)

    def request(self, method, target, headers=None):
        """The response, with its `body` read."""
        with contextlib.closing(http.client.HTTPConnection(self.address.netloc, timeout=PATIENCE_S)) as connection:
            connection.request(method, target, headers=headers or {})
            response = connection.getresponse()
            response.body = response.read()
            return response

    def stop(self):
        """Returns what it wrote to its standard error."""
        self.process.terminate()
        return self.process.communicate(timeout=PATIENCE_S)[1]
