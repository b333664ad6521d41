"""Downloading, against a stand-in for the Hub on the loopback interface."""

import hashlib
import json
import os
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlparse

import pytest

from fixtures.command import error_of, output_of, run_command
from fixtures.scripted import ANSWER, edit_json, write_model

NAME = "acme/tiny"
COMMIT = "c0ffee" + "0" * 34
SHARDS = {"model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"}
INDEX = "model.safetensors.index.json"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        path = urlparse(self.path).path
        hub.requests.append(path)
        files = {
            str(file.relative_to(hub.folder)): file.read_bytes() for file in hub.folder.rglob("*.*")
        }
        file = path.removeprefix(f"/{NAME}/resolve/").partition("/")[2]
        if path == f"/api/models/{NAME}":
            siblings = [{"rfilename": name} for name in files]
            self.reply(200, json.dumps({"id": NAME, "sha": COMMIT, "siblings": siblings}).encode())
        elif not path.startswith(f"/{NAME}/resolve/"):
            self.reply(404, error="RepoNotFound")
        elif hub.gated:
            self.reply(403, error="GatedRepo")
        elif file in hub.failing or file not in files:
            self.reply(404, error="EntryNotFound")
        else:
            if self.command == "GET":
                hub.downloads.add(file)
            self.reply(200, files[file])

    do_HEAD = do_GET  # noqa: N815

    def reply(self, status, body=b"", error=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if error:
            self.send_header("X-Error-Code", error)
        else:
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves one repository. Commands started by the test use it, with an empty cache."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder = write_model(tmp_path / "repository", shards=2)
        server.requests, server.downloads, server.failing, server.gated = [], set(), set(), False
        for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def unreachable():
    """The variables for a Hub whose port is ours but accepts no connection."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield {"HF_ENDPOINT": f"http://127.0.0.1:{reserved.getsockname()[1]}"}


def test_quantizing_keeps_the_files_that_other_programs_need(hub, tmp_path):
    kept = ("merges.txt", "preprocessor_config.json")
    for name in (*kept, "pytorch_model.bin", "pytorch_model.bin.index.json"):
        (hub.folder / name).write_text(name)
    output_of("quantize", NAME, tmp_path / "out", "--format", "mxfp4")
    assert all((tmp_path / "out" / name).read_text() == name for name in kept)
    assert not any("pytorch" in name for name in hub.downloads)


def test_only_the_needed_files_are_fetched_and_only_once(hub):
    (hub.folder / "original").mkdir()
    for name in (
        "consolidated.safetensors",
        "pytorch_model.bin",
        "model.py",
        "original/config.json",
    ):
        (hub.folder / name).write_text("unwanted")
    edit_json(hub.folder / "generation_config.json", do_sample=False)
    assert output_of("run", NAME, "Hi") == f"{ANSWER}\n"
    small = {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"}
    assert hub.downloads == small | {INDEX} | SHARDS

    hub.requests.clear()
    assert output_of("run", NAME, "Hi") == f"{ANSWER}\n"
    assert hub.requests == []


def test_explain_and_random_weights_fetch_only_configs(hub):
    output_of("explain", NAME)
    output_of("run", NAME, "--random-weights", "--max-tokens", 1)
    assert hub.downloads == {"config.json"}
    assert output_of("run", NAME, "Hi") == f"{ANSWER}\n"


def test_a_model_cached_by_another_program_runs_offline(hub, unreachable, tmp_path):
    cached = tmp_path / "home" / "hub" / "models--acme--tiny"
    write_model(cached / "snapshots" / COMMIT)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(COMMIT)
    for offline in (unreachable, {"HF_HUB_OFFLINE": "1"}):
        assert output_of("run", NAME, "Hi", env=offline) == f"{ANSWER}\n"


def test_a_failed_download_is_taken_up_again(hub, unreachable):
    hub.failing = {max(SHARDS)}
    assert run_command("run", NAME, "Hi").returncode == 1
    assert "unreachable" in error_of("run", NAME, "Hi", env=unreachable)
    hub.failing, hub.downloads = set(), set()
    assert output_of("run", NAME, "Hi") == f"{ANSWER}\n"
    assert hub.downloads == {max(SHARDS)}


def test_an_unreachable_hub(hub, unreachable):
    assert "unreachable" in error_of("run", NAME, "Hi", env=unreachable)
    assert "HF_HUB_OFFLINE" in error_of("run", NAME, "Hi", env={"HF_HUB_OFFLINE": "1"})


def test_a_gated_repository(hub):
    hub.gated = True
    assert f"{NAME} is a gated repository" in error_of("run", NAME, "Hi")


def test_a_name_that_is_neither_a_folder_nor_a_repository(hub, tmp_path):
    line = error_of("run", "repositry", "Hi", cwd=tmp_path)
    assert "no such folder (did you mean repository?), and no such repository" in line


@pytest.mark.parametrize(
    ("file", "message"), [("model-Q4_K_M.gguf", "GGUF"), ("pytorch_model.bin", "pickled .bin")]
)
def test_other_weights_are_refused_before_any_download(hub, file, message):
    for name in {INDEX} | SHARDS:
        (hub.folder / name).replace(hub.folder / file)
    assert message in error_of("run", NAME, "Hi")
    assert hub.downloads == set()


@pytest.mark.parametrize("shard", ["absent.safetensors", "../outside.safetensors", "model.py"])
def test_an_index_may_name_only_the_repositorys_shards(hub, shard):
    edit_json(hub.folder / INDEX, weight_map={"a": min(SHARDS), "b": shard})
    assert shard in error_of("run", NAME, "Hi")
    assert not hub.downloads & SHARDS
