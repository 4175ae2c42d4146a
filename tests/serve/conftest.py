"""Servers on loopback, inside the test's process."""

import threading
import time
from contextlib import ExitStack, contextmanager

import httpx
import openai
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from eagle.serve.options import ServeOptions
from eagle.serve.server import Server
from eagle.utils.option_files import make_options
from tests.support import TOY


class Running:
    def __init__(self, server, thread, key):
        self.server, self.url, self._thread = server, server.url, thread
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, trust_env=False, timeout=60)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "none", max_retries=0)

    def complete(self, prompt, **options):
        return self.client.completions.create(model="any", prompt=prompt, **options)

    def chat(self, text, **options):
        messages = [{"role": "user", "content": text}]
        return self.client.chat.completions.create(model="any", messages=messages, **options)

    def metric(self, name):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return sum(s.value for each in families for s in each.samples if s.name == f"vllm:{name}")

    def wait_for(self, name, value):
        deadline = time.monotonic() + 60
        while self.metric(name) != value:
            assert time.monotonic() < deadline, name
            time.sleep(0.01)

    @contextmanager
    def paused(self):
        """No step runs meanwhile."""
        with self.server.service.method.models.lock:
            yield

    def stop(self):
        self.server.stop()
        self._thread.join(60)
        assert not self._thread.is_alive()


@pytest.fixture
def serve(toy):
    """serve(**options) starts a server of the toy target, or of `models`."""
    with ExitStack() as stack:

        def start(models=None, **options):
            own = {} if models else {"ea_model_path": TOY / "eagle1"}
            values = {"port": 0, "max_new_tokens": 12, "batch_size": 4} | own | options
            server = Server(models or toy, make_options(ServeOptions, values, "test"), stack)
            thread = threading.Thread(target=lambda: (torch.set_num_threads(1), server.run()))
            running = Running(server, thread, options.get("api_key"))
            server.listen()
            thread.start()
            stack.callback(running.stop)
            return running

        yield start
