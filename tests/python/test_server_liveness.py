"""The server under clients that leave, stall or crowd it, and at the end of its life."""

import random
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from fixtures.command import error_of
from fixtures.scripted import ANSWER
from fixtures.server import TIMEOUT_SECONDS, events_of, eventually, serving, write_served_model

COMPLETIONS = "/v1/completions"
SHORT, ENDLESS = {"prompt": ":"}, {"prompt": "~", "max_tokens": 30000}
STREAM = {"stream": True}

# `python -m nybble`, except that SIGUSR1 makes the engine's next step fail.
FAILING = """
import signal
from nybble import cli
from nybble.server import lifecycle

def serve(model, *rest, original=lifecycle.serve):
    signal.signal(signal.SIGUSR1, lambda *_: model.llm.engine.inject_failure("a fault"))
    original(model, *rest)

lifecycle.serve = serve
cli.main()
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_served_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def server(model):
    with serving(model, "--device", "cpu", "--max-num-seqs", 2, "--max-queue", 6) as server:
        yield server


def text_of(server, request=SHORT, **options):
    return server.json(COMPLETIONS, request, **options)["choices"][0]["text"]


def aborted(server):
    return sum(
        sample.value
        for sample in server.metrics()
        if (sample.name, sample.labels.get("finished_reason"))
        == ("vllm:request_success_total", "abort")
    )


@pytest.mark.parametrize("stream", [False, True])
def test_closing_the_connection_ends_the_work(server, stream):
    before = aborted(server)
    decoding, reading, queued = ({"prompt": "~" * n} for n in (1, 20000, 2))
    connections = [
        server.send(COMPLETIONS, ENDLESS | prompt | {"stream": stream})
        for prompt in (decoding, reading, queued)
    ]
    eventually(lambda: server.open_requests() == 3)
    for connection in connections:
        connection.close()
    eventually(lambda: server.open_requests() == server.metric("kv_cache_usage_perc") == 0)
    assert aborted(server) == before + 3
    assert text_of(server) == ANSWER


def test_a_full_queue_refuses_at_once(server):
    crowd = server.send(COMPLETIONS, ENDLESS | {"n": 8})
    eventually(lambda: server.open_requests() == 8)
    assert "at most 8" in server.json(COMPLETIONS, SHORT, status=429)["error"]["message"]
    assert server.request("/health").status == 200
    crowd.close()
    eventually(lambda: server.open_requests() == 0)


def test_a_client_that_stops_reading_is_dropped(server):
    before = aborted(server)
    request = {"messages": [{"role": "user", "content": "~"}], "logprobs": True, "top_logprobs": 20}
    connection = server.send("/v1/chat/completions", request | STREAM)
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    eventually(lambda: aborted(server) == before + 1)
    connection.close()
    assert text_of(server) == ANSWER


def test_good_requests_are_answered_among_bad_and_abandoned_ones(server):
    def act(seed):
        choice = random.Random(seed).randrange(4)
        if choice == 0:
            server.send(COMPLETIONS, ENDLESS | {"stream": bool(seed % 2)}).close()
        elif choice == 1:
            server.json(COMPLETIONS, SHORT | {"logit_bias": {"191222": -100}}, status=400)
        else:
            events = events_of(server.request(COMPLETIONS, SHORT | STREAM))
            assert "".join(event["choices"][0]["text"] for event in events) == ANSWER

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(act, range(60)))
    eventually(lambda: server.open_requests() == 0)


def test_keys_guard_the_routes_and_the_cache(model):
    page = "http://localhost:3000"
    flags = ["--api-key", "a", "--api-key", "b", "--allowed-origins", f'["{page}"]']
    with serving(model, "--device", "cpu", *flags) as server:

        def cached(key, **fields):
            request = {"prompt": "secret" * 50 + ":"} | fields
            result = server.json(COMPLETIONS, request, {"Authorization": f"Bearer {key}"})
            return result["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

        assert [cached("a"), cached("a"), cached("b")] == [False, True, False]
        assert [cached("a", cache_salt="x"), cached("a", cache_salt="x")] == [False, True]
        server.json("/tokenize", SHORT, status=401)
        server.json("/v1/models", None, {"Authorization": "Bearer c"}, status=401)
        assert server.request("/health").status == 200
        preflight = server.request(COMPLETIONS, None, {"Origin": page}, "OPTIONS")
        assert (preflight.status, preflight.getheader("Access-Control-Allow-Origin")) == (204, page)
        server.json("/health", None, {"Origin": "http://localhost:3001"}, status=403)

        server.process.terminate()
        assert "secret" not in server.process.stderr.read()


def test_sigterm_lets_open_requests_finish_and_a_second_ends_them(model):
    with serving(model, "--device", "cpu", "--shutdown-timeout", TIMEOUT_SECONDS) as server:
        endless = server.request(COMPLETIONS, ENDLESS | STREAM)
        finite = server.request(COMPLETIONS, ENDLESS | STREAM | {"max_tokens": 1000})
        server.process.terminate()
        eventually(lambda: server.request("/health").status == 503)
        server.json(COMPLETIONS, SHORT, status=503)
        assert events_of(finite)[-1]["choices"][0]["finish_reason"] == "length"
        server.process.terminate()
        assert events_of(endless)[-1]["error"]["code"] == 503
        assert server.process.wait(TIMEOUT_SECONDS) == 0


def test_a_dead_engine_fails_its_requests_and_the_process(model):
    with serving(model, "--device", "cpu", launcher=[sys.executable, "-c", FAILING]) as server:
        streams = [server.request(COMPLETIONS, ENDLESS | STREAM) for _ in range(2)]
        whole = server.send(COMPLETIONS, ENDLESS)
        eventually(lambda: server.open_requests() == 3)
        server.process.send_signal(signal.SIGUSR1)
        assert whole.getresponse().status == 500
        assert all("a fault" in events_of(stream)[-1]["error"]["message"] for stream in streams)
        assert server.process.wait(TIMEOUT_SECONDS) == 1
        assert "nybble: error: the engine has failed" in server.process.stderr.read()


def test_a_bad_start_is_one_line(model, server):
    assert "Address already in use" in error_of("serve", model, "--port", server.port)
    assert "--speculative-config" in error_of("serve", model, "--speculative-config", "{}")
    assert "such as 4096, 32k" in error_of("serve", model, "--max-model-len", "1.5")
    assert "--api-key" in error_of("serve", model, "--api-key", "")
