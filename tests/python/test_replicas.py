"""Two servers behind vllm-router, set up as docs/distributed.md says."""

import contextlib
import http.client
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest

from fixtures.scripted import ANSWER
from fixtures.server import Server, events_of, eventually, serving, write_served_model

pytestmark = pytest.mark.skipif(not find_spec("vllm_router"), reason="needs vllm-router")

COMPLETIONS = "/v1/completions"
LONG_TOKENS = 4000
FLAGS = """
--policy cache_aware --worker-startup-check-interval 1
--health-check-interval-secs 2 --health-failure-threshold 1 --cb-failure-threshold 1
"""


class Router(Server):
    def __init__(self, port):
        self.port = port

    def send(self, path, body=None):
        return super().send(path, body, {"Content-Type": "application/json"})

    def is_ready(self):
        with contextlib.suppress(OSError):
            return self.request("/health").status == 200
        return False


def free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in held]


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    model = write_served_model(tmp_path_factory.mktemp("model"))
    with contextlib.ExitStack() as stack:
        replicas = [stack.enter_context(serving(model, "--device", "cpu")) for _ in range(2)]
        port, metrics_port = free_ports(2)
        line = [sys.executable, "-m", "vllm_router.launch_router", *FLAGS.split()]
        line += ["--host", "127.0.0.1", "--port", str(port), "--log-level", "error"]
        line += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(metrics_port)]
        line += ["--worker-urls", *(replica.url for replica in replicas)]
        stack.callback(stack.enter_context(subprocess.Popen(line)).kill)
        router = Router(port)
        eventually(router.is_ready)
        yield router, replicas


def test_prompts_return_to_the_replica_that_has_their_prefix(service):
    router, _ = service
    for turn in range(3):
        for letter in "abcd":
            answer = router.json(COMPLETIONS, {"prompt": letter * 200 + f"{turn}:"})
            assert answer["choices"][0]["text"] == ANSWER
            assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == (192 if turn else 0)


def test_a_killed_replica_loses_only_its_own_open_requests(service):
    router, (victim, survivor) = service

    def is_whole(response):
        with contextlib.suppress(http.client.HTTPException, OSError, ValueError, AssertionError):
            events = events_of(response)
            return "".join(event["choices"][0]["text"] for event in events) == "~" * LONG_TOKENS
        return False

    def ask(number):
        return router.json(COMPLETIONS, {"prompt": f"{number}:"})["choices"][0]["text"]

    def prompt_tokens():
        return [replica.metric("prompt_tokens_total") for replica in (victim, survivor)]

    def open_stream(letter):
        """The stream, and whether the victim has it."""
        before = prompt_tokens()
        body = {"prompt": f"{letter * 9}~", "max_tokens": LONG_TOKENS, "stream": True}
        stream = router.request(COMPLETIONS, body)
        eventually(lambda: prompt_tokens() != before)
        return stream, prompt_tokens()[0] != before[0]

    streams = [open_stream(letter) for letter in "pqrstu"]
    assert {at_risk for _, at_risk in streams} == {False, True}
    victim.process.kill()
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(ask, range(24))) == {ANSWER}
    # A stream of the victim's may have been finished by then.
    assert all(is_whole(stream) or at_risk for stream, at_risk in streams)
