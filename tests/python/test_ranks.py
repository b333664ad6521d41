"""The processes of a split model: how they start, and how they end."""

import os
import signal
import subprocess
import sys
import time

import pytest

import nybble
from fixtures.command import error_of
from fixtures.ranks import descendants, needs_mpich, network_sockets, rank_processes, status_of
from fixtures.scripted import ANSWER
from fixtures.server import TIMEOUT_SECONDS, eventually, serving, write_served_model
from nybble.options import ModelOptions
from nybble.ranks import launcher, wheels

pytestmark = needs_mpich

SPLIT = ("--device", "cpu", "--tensor-parallel-size", 2)
COMPLETIONS = "/v1/completions"

# It has no guard for being imported again.
SCRIPT = """
import sys, nybble
print("started", flush=True)
llm = nybble.LLM(sys.argv[1], "cpu", tensor_parallel_size=2)
print(ascii(llm.generate(":")[0].outputs[0].text))
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_served_model(tmp_path_factory.mktemp("model"))


def assert_all_end(processes):
    assert processes
    eventually(lambda: not any(map(status_of, processes)))


def run_script(model, *launcher, cwd):
    (cwd / "script.py").write_text(SCRIPT)
    return subprocess.run(
        [*launcher, sys.executable, "script.py", model],
        capture_output=True,
        encoding="utf-8",
        cwd=cwd,
        timeout=TIMEOUT_SECONDS,
    )


def test_a_script_starts_its_own_ranks_and_is_not_run_again(model, tmp_path):
    result = run_script(model, cwd=tmp_path)
    assert (result.returncode, result.stdout, result.stderr) == (0, f"started\n{ANSWER!a}\n", "")


def test_under_a_launcher_only_rank_0_goes_on(model, tmp_path):
    result = run_script(model, wheels.mpich_file("mpiexec.gforker"), "-n", "2", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert (result.stdout.count("started"), result.stdout.count(ascii(ANSWER))) == (2, 1)


def test_a_job_of_another_size_is_refused(model):
    line = error_of("run", model, "Hi", *SPLIT, env={"PMI_SIZE": "3", "PMI_RANK": "0"})
    assert "expected the 3 ranks" in line


def test_an_impossible_split_starts_no_rank(model, monkeypatch):
    monkeypatch.setattr(launcher.Ranks, "connect", lambda _: pytest.fail("ranks were started"))
    with pytest.raises(
        nybble.Error, match="expected 1 to 2, since the model has 2 attention heads"
    ):
        nybble.LLM(model, "cpu", tensor_parallel_size=1000)


def test_a_server_opens_one_port_and_outlasts_sigterm_to_its_ranks(model):
    with serving(model, *SPLIT) as server:
        job = descendants(server.process.pid)
        assert [address for process in job for address in network_sockets(process)] == []
        for process in rank_processes(server.process.pid):
            os.kill(process, signal.SIGTERM)
        assert server.json(COMPLETIONS, {"prompt": ":"})["choices"][0]["text"] == ANSWER
        server.process.terminate()
        assert server.process.wait(TIMEOUT_SECONDS) == 0
        assert_all_end(job)


@pytest.mark.parametrize(
    ("rank", "fault", "busy"),
    [(1, signal.SIGKILL, False), (0, signal.SIGKILL, True), (1, signal.SIGSTOP, True)],
)
def test_a_killed_or_stalled_rank_ends_the_server(model, rank, fault, busy):
    with serving(model, *SPLIT, "--rank-timeout", 3) as server:
        job = descendants(server.process.pid)
        if busy:
            connection = server.send(COMPLETIONS, {"prompt": "~", "max_tokens": 30000})
            eventually(lambda: server.metric("generation_tokens_total") > 0)
        os.kill(rank_processes(server.process.pid)[rank], fault)
        if busy:
            assert connection.getresponse().status == 500
        assert server.process.wait(TIMEOUT_SECONDS) == 1
        log = server.process.stderr.read()
        assert "a rank has died, or stalled" in log
        assert "signaled with Quit" not in log  # That would dump a core.
        assert_all_end(job)


def test_ranks_end_with_a_caller_that_is_killed(model):
    with serving(model, *SPLIT) as server:
        job = descendants(server.process.pid)
        server.process.kill()
        assert_all_end(job)


def test_idle_ranks_outlast_the_timeout_and_end_with_their_model(model):
    before = descendants(os.getpid())
    llm = nybble.LLM(model, "cpu", tensor_parallel_size=2, rank_timeout=2)
    job = set(descendants(os.getpid())) - set(before)
    time.sleep(2.5)
    assert llm.generate(":")[0].outputs[0].text == ANSWER
    del llm
    assert_all_end(job)


def test_one_rank_takes_the_path_of_several(model, device, monkeypatch):
    """On a GPU this runs NCCL, and inside CUDA graphs."""

    def with_one_rank(options, original=ModelOptions.to_native):
        native = original(options)
        native.use_ranks(launcher.Ranks(1, TIMEOUT_SECONDS).connect)
        return native

    monkeypatch.setattr(ModelOptions, "to_native", with_one_rank)
    llm = nybble.LLM(model, device, max_model_len=256, max_num_seqs=4)
    assert rank_processes(os.getpid())
    assert [result.outputs[0].text for result in llm.generate([":", "ab:"])] == [ANSWER] * 2
