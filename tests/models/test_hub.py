"""The hub's refusals, from a stand-in server on loopback."""

import http.server
import threading

import pytest


class Refusing(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(403 if "gated" in self.path else 404)
        self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
        self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with http.server.HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def environment(server):
    return {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "NO_PROXY": "127.0.0.1"}


def cut_off(server):
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(
    ("name", "message"), [("a/gated", "it is gated"), ("a/absent", "no such model"), ("a/offline", "not cached")]
)
def test_one_line_says_why_there_is_no_model(name, message, server, spawn, tmp_path):
    if name == "a/offline":
        cut_off(server)
    process = spawn("generate", "--model", name, env=environment(server) | {"HF_HOME": str(tmp_path)})
    output, errors = process.communicate()
    assert (process.returncode, output, len(errors.splitlines())) == (2, "", 1), errors
    assert f"model {name}" in errors and message in errors


@pytest.mark.hub
def test_a_cached_model_needs_no_network(server, spawn, get_hub_sampler):
    get_hub_sampler("google/flan-t5-small")
    cut_off(server)
    process = spawn("generate", "--model", "google/flan-t5-small", "--show-prompts", env=environment(server))
    output, errors = process.communicate()
    assert (process.returncode, errors) == (0, "")
    assert "lighthouse" in output
