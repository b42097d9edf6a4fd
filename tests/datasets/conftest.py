import functools
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A folder and the local URL that serves it, with an empty cache and no FASTSB_DATA."""
    folder = tmp_path / "served"
    folder.mkdir()
    monkeypatch.delenv("FASTSB_DATA", raising=False)
    monkeypatch.setenv("FASTSB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(SimpleHTTPRequestHandler, directory=folder)
    with HTTPServer(("127.0.0.1", 0), handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield folder, f"http://127.0.0.1:{httpd.server_port}"
        httpd.shutdown()
