"""One stream's decode and prefill through `LLM.generate`, on random weights, sampling included."""

import argparse
import random
import statistics
import time

import nybble

CONTEXT = 1024
DECODE_STEPS = 64
PREFILL_TOKENS = 4096


def load(model: str, quantize: str | None) -> nybble.LLM:
    # The cache is no larger than the run needs, so that the card can hold other models too.
    return nybble.LLM(
        model, quantize=quantize, random_weights=True, kv_cache_tokens=2 * PREFILL_TOKENS
    )


def seconds(llm: nybble.LLM, prompt_tokens: int, new_tokens: int) -> float:
    """The median of three, each on a new prompt, after one to warm up."""
    params = nybble.SamplingParams(max_tokens=new_tokens, ignore_eos=True)

    def once() -> float:
        prompt = random.choices(range(10_000), k=prompt_tokens)
        start = time.perf_counter()
        llm.generate([prompt], params)
        return time.perf_counter() - start

    once()
    return statistics.median(once() for _ in range(3))


def report(llm: nybble.LLM) -> str:
    decode = seconds(llm, CONTEXT, 1 + DECODE_STEPS) - seconds(llm, CONTEXT, 1)
    prefill = seconds(llm, PREFILL_TOKENS, 1)
    return f"decode {DECODE_STEPS / decode:,.0f}, prefill {PREFILL_TOKENS / prefill:,.0f} tok/s"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quantize")
    arguments = parser.parse_args()
    print(report(load(arguments.model, arguments.quantize)))
