"""What HTTP costs: streamed requests to `nybble serve`, against the same in `LLM.generate`.

Two copies of the model take turns, so that a drifting machine slows both alike.
"""

import argparse
import random
import statistics
import time

import uvloop
from serve_process import serving

import nybble
from nybble.bench.load import Load, measure, random_prompt


def direct_seconds(llm: nybble.LLM, load: Load) -> float:
    generator = random.Random(load.seed)
    prompts = [random_prompt(generator, load.input_tokens) for _ in range(load.requests)]
    params = nybble.SamplingParams(max_tokens=load.output_tokens, ignore_eos=True, temperature=0)
    start = time.perf_counter()
    llm.generate(prompts, params, use_tqdm=False)
    return time.perf_counter() - start


def served_seconds(load: Load) -> float:
    report = uvloop.run(measure(load))
    assert report["output_tokens"] == load.requests * load.output_tokens, report
    return float(report["seconds"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--threads", type=int, default=0)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 32, 256])
    parser.add_argument("--input-len", type=int, default=128)
    parser.add_argument("--output-len", type=int, default=128)
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    most, context = max(arguments.streams), 2 * (arguments.input_len + arguments.output_len)
    flags = [f"--max-num-seqs={most}", f"--max-model-len={context}"]
    flags += [f"--threads={arguments.threads}", *["--random-weights"] * arguments.random_weights]

    with serving(arguments.model, *flags) as (url, _):

        def load(streams: int, output_tokens: int) -> Load:
            return Load(
                url=url,
                model=None,
                api_key=None,
                chat=False,
                requests=streams,
                concurrency=streams,
                rate=float("inf"),
                input_tokens=arguments.input_len,
                output_tokens=output_tokens,
                temperature=0,
                seed=random.getrandbits(64),
            )

        llm = nybble.LLM(
            arguments.model,
            threads=arguments.threads,
            random_weights=arguments.random_weights,
            max_num_seqs=most,
            max_model_len=context,
        )
        print("| Streams | generate, tok/s | HTTP, tok/s | Cost |")
        for streams in arguments.streams:
            loads = [load(streams, n) for n in (4, *[arguments.output_len] * arguments.runs)]
            _warm_up, *pairs = [(direct_seconds(llm, x), served_seconds(x)) for x in loads]
            tokens = streams * arguments.output_len
            direct, served = (tokens / statistics.median(x) for x in zip(*pairs, strict=True))
            cost = 1 - served / direct
            print(f"| {streams} | {direct:,.0f} | {served:,.0f} | {cost:.1%} |", flush=True)


if __name__ == "__main__":
    main()
