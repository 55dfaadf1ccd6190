"""Time one step of a decoder at a long cache, before and after `--cache-layout auto`.

The decoders are exports by Hugging Face's optimum, as in docs/recipes.md. Each version first
generates 20 greedy tokens from its own caches, which must be the original's. It is then timed in
turn with the original, with its dims left dynamic as in a real loop. A figure is the median of its
time / the original's, in CPU time of one thread. The control is a second copy of the original.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

import common
import layoutopt
import running
from latency import CONTROL, ORIGINAL, cell, summarize

PROMPT, STEPS, LEAST_ROUNDS = [64, 88, 7], 20, 9


def in_onnxruntime(path):
    session = running.open_session(path, "ENABLE_ALL")
    return lambda feeds: session.run(None, feeds)


def in_openvino(path):
    import openvino

    config = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.Core().compile_model(path, "CPU", config).create_infer_request()
    return lambda feeds: request.infer([*feeds.values()], share_inputs=True).to_tuple()


RUNTIMES = {"onnxruntime": in_onnxruntime, "openvino": in_openvino}


class Decoder:
    """A model in a runtime. Its first output is the logits, and the others are its caches."""

    def __init__(self, path, runtime):
        inputs = onnx.load(path, load_external_data=False).graph.input
        self.dims = {each.name: each.type.tensor_type.shape.dim for each in inputs}
        self.run = RUNTIMES[runtime](path)

    def feeds(self, token, length, caches=None):
        """The inputs for one token after `length` others. Without `caches`, those are random."""
        known = {
            "input_ids": np.array([[token]]),
            "attention_mask": np.ones((1, length + 1), np.int64),
            "position_ids": np.array([[length % 32]]),  # a small model may have few positions
        }
        pasts, rng = [name for name in self.dims if name not in known], np.random.default_rng(0)
        shapes = ([1, *(dim.dim_value or length for dim in self.dims[name][1:])] for name in pasts)
        known |= dict(zip(pasts, caches or [rng.random(shape, np.float32) for shape in shapes]))
        return {name: known[name] for name in self.dims}

    def generate(self):
        """Feeds the prompt token by token too, so that a pinned step can take it."""
        tokens, caches = [*PROMPT], None
        for length in range(len(PROMPT) + STEPS - 1):
            logits, *caches = self.run(self.feeds(tokens[length], length, caches))
            if length + 1 == len(tokens):
                tokens.append(int(logits[0, -1].argmax()))
        return tokens


def versions(runtime, original):
    """The keywords of `optimize` for each column."""
    step = {dim.dim_param: 1 for dim in original.dims["input_ids"]}
    return {
        "auto": {"cache_layout": "auto"},
        "auto, target": {"cache_layout": "auto", "target": runtime},
        "auto, target, step pinned": {"cache_layout": "auto", "target": runtime, "dim": step},
    }


def compare(original, other, args):
    """The milliseconds of both in each round."""
    feeds = [each.feeds(PROMPT[0], args.length - 1) for each in (original, other)]
    times, end = ([], []), time.process_time() + args.seconds
    while len(times[0]) < LEAST_ROUNDS or time.process_time() < end:
        for index in random.sample(range(2), 2):
            start = time.process_time()
            (original, other)[index].run(feeds[index])
            times[index].append(1000 * (time.process_time() - start))
    return times


def time_model(path, runtime, args):
    original = Decoder(path, runtime)
    tokens = original.generate()
    old, new = compare(original, Decoder(path, runtime), args)
    figures = {ORIGINAL: summarize(old, old), CONTROL: summarize(new, old)}
    for name, keywords in versions(runtime, original).items():
        with tempfile.TemporaryDirectory() as scratch:
            layoutopt.optimize(path, **keywords).save(file := Path(scratch, "model.onnx"))
            decoder = Decoder(file, runtime)
            if decoder.generate() != tokens:
                raise SystemExit(f"{path} in {runtime}: '{name}' generates other tokens")
            old, new = compare(original, decoder, args)
            del decoder
        figures[name] = summarize(new, old)
        common.progress(f"{path} in {runtime}, {name}: {cell(figures, name)}")
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="decoders with a cache")
    parser.add_argument("--runtimes", nargs="+", choices=RUNTIMES, default=list(RUNTIMES))
    parser.add_argument("--length", type=int, default=1024, help="the tokens, with the new one")
    parser.add_argument("--seconds", type=float, default=2, help="for each figure")
    common.add_output_argument(parser, "decoding")
    args = parser.parse_args()

    results = {
        f"{path.parent.name}/{path.stem} in {runtime}": time_model(path, runtime, args)
        for path in args.models
        for runtime in args.runtimes
    }
    columns = [name for name in next(iter(results.values())) if name != CONTROL]
    rows = [[model, *(cell(row, name) for name in columns)] for model, row in results.items()]
    common.save_results(args.output, results, text := common.table(["model", *columns], rows))
    print(text)


if __name__ == "__main__":
    main()
