"""Mixed load on `nybble serve`, with disconnects and bad requests. Other flags go to the server.

The exit status is 1 if a request got the wrong answer, or any work was left at the end.
"""

import argparse
import asyncio
import contextlib
import json
import random
import re
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import aiohttp
from serve_process import serving

from nybble.bench.load import random_prompt

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
SCHEMA = {"type": "object", "properties": {"n": {"enum": [2, 3]}}, "required": ["n"]}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": SCHEMA}}]
GOOD: list[tuple[str, dict[str, Any]]] = [
    (COMPLETIONS, {}),
    (COMPLETIONS, {"n": 2, "temperature": 1, "frequency_penalty": 1, "stop": ["end"]}),
    (COMPLETIONS, {"echo": True, "logprobs": 1}),
    (CHAT, {}),
    (CHAT, {"logprobs": True, "top_logprobs": 3, "cache_salt": "a"}),
    (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}),
    (CHAT, {"tools": TOOLS, "tool_choice": "required"}),
]
BAD: list[dict[str, Any]] = [
    {"logit_bias": {"99999999": 1}},
    {"temperature": "hot"},
    {"n": 1000},
    {"use_beam_search": True},
    {"structured_outputs": {"regex": "("}, "tool_choice": None},
]


async def act(session: aiohttp.ClientSession, generator: random.Random) -> str:
    """Sends one request, and says how it went."""
    path, fields = generator.choice(GOOD)
    text = random_prompt(generator, generator.randint(1, 150))
    body = fields | {"prompt": text, "messages": [{"role": "user", "content": text}]}
    body |= {"max_tokens": generator.randint(1, 32), "stream": generator.random() < 0.5}
    kind = generator.choices(["good", "abandoned", "bad"], [3, 1, 1])[0]
    if kind == "abandoned":
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(generator.uniform(0, 0.05)):
                async with session.post(path, json=body | {"max_tokens": 30000}) as response:
                    await response.read()
        return kind
    data = json.dumps(body)
    if kind == "bad":
        data = generator.choice([data[:-1], *(json.dumps(body | bad) for bad in BAD)])
    async with session.post(path, data=data) as response:
        answer = await response.text()
    finished = re.findall(r'"finish_reason":"(?:stop|length|tool_calls)"', answer)
    if kind == "bad" and response.status == 400:
        return "refused"
    if kind == "good" and len(finished) == body.get("n", 1):
        return "answered"
    print(f"{path} {data:.300}\n  {response.status} {answer[-300:]}", file=sys.stderr)
    return "wrong"


def resident_megabytes(process: int) -> float:
    return int(Path(f"/proc/{process}/status").read_text().split("VmRSS:")[1].split()[0]) * 1.024e-3


async def soak(url: str, process: int, seconds: float, rate: float) -> bool:
    generator, outcomes = random.Random(0), Counter[str]()

    async def count(seed: int) -> None:
        outcome = await act(session, random.Random(seed))
        outcomes[outcome] += 1

    async with aiohttp.ClientSession(url) as session:
        start = time.monotonic()
        async with asyncio.TaskGroup() as requests:
            for tenth in range(1, 11):
                while (elapsed := time.monotonic() - start) < seconds * tenth / 10:
                    requests.create_task(count(generator.getrandbits(64)))
                    await asyncio.sleep(generator.expovariate(rate))
                memory = resident_megabytes(process)
                print(f"{elapsed:4.0f} s  {memory:.1f} MB  {dict(outcomes)}", flush=True)
        await asyncio.sleep(2)
        async with session.get("/metrics") as response:
            gauges = r"(?m)^vllm:(num_requests_\w+|kv_cache_usage_perc)\S* (\S+)$"
            left = dict(re.findall(gauges, await response.text()))
    print(dict(outcomes), left)
    return not outcomes["wrong"] and set(left.values()) == {"0.0"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--rate", type=float, default=10, help="Requests a second.")
    arguments, flags = parser.parse_known_args()
    with serving(arguments.model, *flags) as (url, process):
        sys.exit(0 if asyncio.run(soak(url, process, arguments.seconds, arguments.rate)) else 1)


if __name__ == "__main__":
    main()
