"""The Hub's real client, against a small Hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants

from eagle import EagleError
from eagle.nn.hub import locate

MAIN, OLDER, LISTED = "a" * 40, "b" * 40, "c" * 40
INDEX = json.dumps({"weight_map": {"x": "part-1.safetensors"}}).encode()
FILES = {
    MAIN: dict.fromkeys(["config.json", "spiece.model", "mask_embedding.pt"], b"{}")
    | dict.fromkeys(["part-1.safetensors", "pytorch_model.bin", "tf_model.h5"], b"weights")
    | {"model.safetensors.index.json": INDEX},
    OLDER: {"config.json": b"{ }", "pytorch_model.bin": b"older"},
}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Like some mirrors, it lists another commit as main than it serves."""
    state = SimpleNamespace(dropped=None, files=dict(FILES))

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def reply(self, status, body=b"", **headers):
            self.send_response(status)
            for name, value in {"Content_Length": len(body), **headers}.items():
                self.send_header(name.replace("_", "-"), str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def do_GET(self):
            parts = unquote(urlsplit(self.path).path).split("/")[1:]
            is_api = parts[0] == "api"
            revision = (parts[5:] or ["main"])[0] if is_api else parts[3]
            commit = {"main": LISTED if is_api else MAIN, "v1": OLDER}.get(revision, revision)
            if (files := state.files.get(commit)) is None:
                return self.reply(404, X_Error_Code="RevisionNotFound")
            if is_api:
                tree = [
                    {"type": "file", "path": name, "rfilename": name, "size": len(data)}
                    | {"oid": hashlib.sha1(data).hexdigest()}
                    for name, data in files.items()
                ]
                about = {"id": "owner/model", "sha": commit, "siblings": tree}
                return self.reply(200, json.dumps(tree if parts[4] == "tree" else about).encode())
            if (data := files.get(name := "/".join(parts[4:]))) is None:
                return self.reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
            sent = data[:2] if name == state.dropped else data
            etag = hashlib.sha1(data).hexdigest()
            return self.reply(200, sent, Content_Length=len(data), ETag=etag, X_Repo_Commit=commit)

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("time.sleep", lambda seconds: None)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield state
        server.shutdown()


def names(folder):
    return {path.name for path in folder.iterdir()}


def test_an_id_gives_every_file_that_is_read_and_one_copy_of_the_weights(hub):
    assert names(locate("owner/model")) == FILES[MAIN].keys() - {"pytorch_model.bin", "tf_model.h5"}


def test_a_revision_is_named_after_an_at_sign(hub):
    for revision in ("v1", OLDER):
        assert (locate(f"owner/model@{revision}") / "pytorch_model.bin").read_bytes() == b"older"
    with pytest.raises(EagleError, match="the Hub did not serve it"):
        locate("owner/model@v9")


def test_an_adapter_has_no_config_of_a_model(hub):
    hub.files[MAIN] = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"weights"}
    assert names(locate("owner/model")) == hub.files[MAIN].keys()


def test_what_transformers_cached_loads_offline(hub, monkeypatch):
    for name in FILES[OLDER]:
        file = huggingface_hub.hf_hub_download("owner/model", name, revision="v1")
    huggingface_hub.hf_hub_download("owner/model", "config.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert str(locate("owner/model@v1") / name) == file
    with pytest.raises(EagleError, match="the Hub did not serve it"):
        locate("owner/model")  # Its weights are not in the cache.


def test_a_dropped_download_is_an_error_and_the_next_try_completes_it(hub):
    hub.dropped = "part-1.safetensors"
    with pytest.raises(EagleError, match="run the command again"):
        locate("owner/model")
    hub.dropped = None
    assert "part-1.safetensors" in names(locate("owner/model"))
