"""Servers on loopback that speak other engines' protocols, and fail as they are told to."""

import fcntl
import json
import threading
import uuid
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM


class StandIn(ThreadingHTTPServer):
    """`fault(number)` names what goes wrong with the n-th POST: drop, stall, a status, or more."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.fault, self.bodies, self.keys = lambda number: None, [], set()
        self.error_headers = {}  # They go with each status that `fault` names.
        self.pages = {"/v1/models": {"data": [{"id": "toy"}]}}
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.keys.add(self.headers["Authorization"])
        page = self.server.pages.get(self.path)
        self._send(200 if page else 404, page)

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.bodies.append(body)
            server.keys.add(self.headers["Authorization"])
            fault = server.fault(len(server.bodies))
        if fault == "stall":
            with suppress(OSError):
                self.rfile.read()  # It returns when the client hangs up.
        elif isinstance(fault, int):
            self._send(
                fault, {"error": f"no, {self.headers['Authorization']}"}, server.error_headers
            )
        elif fault != "drop":
            self._send(*server.reply(body, fault))

    def _send(self, status, body, headers=None):
        with suppress(OSError):
            self.send_response(status)
            for name, value in (headers or {}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


class Vllm(StandIn):
    """It follows vLLM's extract_hidden_states method and its ExampleHiddenStatesConnector."""

    def __init__(self, target, folder, taps):
        self.folder, self.taps = Path(folder).resolve(), taps
        self.folder.mkdir()
        self.load(target)
        super().__init__()

    def load(self, target):
        """Run another model from now on, as after a restart."""
        self.model = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
        self.norm, self.model.model.norm = self.model.model.norm, torch.nn.Identity()

    def state_taps(self):
        """Show the config, as vLLM does in its development mode."""
        config = {"vllm_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": self.taps}}}
        self.pages["/server_info?config_format=json"] = config

    @property
    def tokens_read(self):
        return sum(len(body["prompt"]) for body in self.bodies)

    def _continuation(self, ids, body, fault):
        """Return the prompt's hidden states, and the tokens that follow the prompt."""
        generator = torch.Generator().manual_seed(body.get("seed") or 0)
        output = self.model.model(torch.tensor([ids]), output_hidden_states=True)
        states, tokens = output.hidden_states, []
        while True:
            logits = self.model.lm_head(self.norm(output.last_hidden_state[0, -1]))
            if temperature := {"hot": 50}.get(fault, body["temperature"]):
                chances = (logits / temperature).softmax(0)
                tokens.append(int(chances.multinomial(1, generator=generator)))
            else:
                tokens.append(int(logits.argmax()))
            if len(tokens) == body["max_tokens"] or tokens[-1] in body.get("stop_token_ids", ()):
                return states, tokens
            cache = output.past_key_values
            output = self.model.model(torch.tensor([tokens[-1:]]), cache=cache)

    @torch.no_grad()
    def reply(self, body, fault):
        assert body["return_token_ids"]
        ids = body["prompt"][::-1] if fault == "ids" else body["prompt"]
        with self.lock:
            states, tokens = self._continuation(ids, body, fault)
        tokens = {"broken off": tokens[:-1], "huge": [10**6] * len(tokens)}.get(fault, tokens)
        tapped = torch.stack([states[tap][0] for tap in self.taps], 1)
        tapped = {"short": tapped[1:], "nan": tapped * torch.nan}.get(fault, tapped)
        path = self.folder / f"{uuid.uuid4().hex}.safetensors"
        if isinstance(fault, Path):
            path = fault
        else:
            fcntl.flock(lock := open(f"{path}.lock", "w"), fcntl.LOCK_EX)  # noqa: SIM115
            path.write_bytes(b"half")
            tensors = {"token_ids": torch.tensor(ids), "hidden_states": tapped}
            threading.Timer(0.02, lambda: (save_file(tensors, path), lock.close())).start()
        choice = {"prompt_token_ids": body["prompt"], "token_ids": tokens}
        return 200, {"choices": [choice], "kv_transfer_params": {"hidden_states_path": str(path)}}
