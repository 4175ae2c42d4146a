"""A head's card, and `eagle push` against a stand-in Hub on loopback."""

import base64
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import ModelCard, constants

from eagle.heads.card import without_paths
from tests import support
from tests.support import TOY, TOY_TARGET, eagle, refusal


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        files = [{"type": "file", "path": p, "size": 1, "oid": "0"} for p in self.server.files]
        self.reply(
            files if "/tree/" in self.path else {"id": "me/head", "private": self.server.private}
        )

    def do_POST(self):
        body, hub = self.rfile.read(int(self.headers["Content-Length"])), self.server
        if self.headers["Authorization"] != "Bearer hf_right":
            return self.reply({"error": "Invalid credentials"}, 401)
        if self.path.endswith("/create"):
            asked = json.loads(body)
            is_private = asked.get("private") or asked.get("visibility") == "private"
            hub.private = is_private if hub.private is None else hub.private
        if "/preupload/" in self.path:
            files = [
                each | {"uploadMode": "regular", "shouldIgnore": False}
                for each in json.loads(body)["files"]
            ]
            return self.reply({"files": files})
        for line in map(json.loads, body.splitlines()) if "/commit/" in self.path else ():
            if line["key"] == "file":
                hub.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
        url = f"{hub.url}/me/head"
        return self.reply({"url": url, "commitUrl": f"{url}/commit/1", "commitOid": "1"})

    def reply(self, value, status=200):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body := json.dumps(value).encode())))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.private, server.url = (
            {},
            None,
            f"http://127.0.0.1:{server.server_port}",
        )
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "hf_right")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_a_trained_head_is_pushed_with_its_card_and_without_paths_or_data(hub, tmp_path):
    rows = [support.conversation(f"t{n} t1", "t3 t4 t5 t6") for n in range(24)]
    flags = ["--data", support.write_lines(tmp_path / "chats.jsonl", rows), "--max-steps", 2]
    flags += ["--init-from", TOY / "eagle1", "--lr", 0.0123, "--eval-tokens", 8]
    assert eagle("train", *TOY_TARGET, *flags, "--output-dir", "head") == 0
    shutil.copy("chats.jsonl", "head")
    assert eagle("push", "head", "me/head") == 0
    assert (hub.private, {*hub.files}) == (True, {"config.json", "model.safetensors", "README.md"})
    assert hub.files == {name: Path("head", name).read_bytes() for name in hub.files}
    card = ModelCard(hub.files["README.md"].decode())
    assert card.data.library_name == "eagle-tree"
    assert all(each in card.text for each in ("`chats.jsonl`", "lr = 0.0123", "Held-out tau: "))
    assert not any(
        str(path).encode() in file for path in (tmp_path, TOY) for file in hub.files.values()
    )


def test_an_earlier_head_loses_its_paths_and_nothing_is_replaced_or_published_unasked(
    hub, capsys, monkeypatch
):
    shutil.copytree(TOY / "eagle1", "head")
    own = {"format_version": 1, "training": {"init_from": "/home/someone/first"}}
    support.edit_json(Path("head/config.json"), eagle_tree=own)
    hub.private = False
    assert "add --public" in refusal(capsys, "push", "head", "me/head")
    assert eagle("push", "head", "me/head", "--public") == 0
    assert not any(b"someone" in each for each in hub.files.values())
    assert "add --replace" in refusal(capsys, "push", "head", "me/head", "--public")
    assert "no finished head" in refusal(capsys, "push", ".", "me/head")
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    assert "hf auth login" in refusal(capsys, "push", "head", "me/head", "--replace", "--public")


def test_only_paths_are_cut():
    Path("runs").mkdir()
    names = ["Qwen/Qwen3-8B", "runs/head", "~/a b/c/", r"C:\data\d.csv", "m:Head(path='/a/b.pt')"]
    assert without_paths(names) == ["Qwen/Qwen3-8B", "head", "c", "d.csv", "m:Head(path='b.pt')"]
