"""INT8 MiniLM and int4 SmolLM2 on the CPU beside onnxruntime: their times, and their errors against the float models.

OMP_NUM_THREADS sets the threads of both.
"""

import argparse
import json
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import rabbet as rb
import smollm
from decode import Run, plain_loop

MINILM = "Xenova/all-MiniLM-L6-v2"
TEXT = (Path(__file__).parents[1] / "docs" / "architecture.md").read_text().partition("## The graph")[2]
ROUNDS = 7
ROUND_SECONDS = 0.4
NEW_TOKENS = 32

Clock = Callable[[], float]
Timer = Callable[[], float]  # the seconds that one piece of work takes


def onnxruntimes(path: str | Path) -> Run:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS", len(os.sched_getaffinity(0))))
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [port.name for port in session.get_inputs()]
    return lambda *arguments: session.run(None, dict(zip(names, arguments, strict=True)))


def token_ids(repository: str, batch: int, length: int) -> Any:
    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    return np.array([tokenizer.encode(TEXT[1000 * row :]).ids[:length] for row in range(batch)])


def error(results: Any, expected: Any) -> float:
    """The root mean square, relative to that of the float model's first output."""
    first = results[0] if isinstance(results, list | tuple) else results
    return round(float(np.linalg.norm(np.asarray(first) - expected) / np.linalg.norm(expected)), 5)


def median_ms(timers: Sequence[Timer]) -> list[float]:
    """They take turns. The first half of each turn does not count: the other's threads may still be spinning."""
    samples: list[list[float]] = [[] for _ in timers]
    for _ in range(ROUNDS):
        for timer, kept in zip(timers, samples, strict=True):
            turn, end = [timer()], time.perf_counter() + ROUND_SECONDS
            while time.perf_counter() < end:
                turn.append(timer())
            kept += turn[len(turn) // 2 :]
    return [1e3 * statistics.median(kept) for kept in samples]


def seconds(clock: Clock, call: Callable[..., object], *arguments: Any) -> float:
    start = clock()
    call(*arguments)
    return clock() - start


def times(name: str, timers: Sequence[Timer]) -> dict[str, Any]:
    ours, theirs = median_ms(timers)
    return {"case": name, "ms": round(ours, 2), "onnxruntime_ms": round(theirs, 2), "ratio": round(ours / theirs, 2)}


def compare(name: str, runs: Sequence[Run], floats: Run, arguments: Sequence[Any], clock: Clock) -> dict[str, Any]:
    expected = floats(*arguments)[0]
    ours, theirs = (error(run(*arguments), expected) for run in runs)
    row = times(name, [partial(seconds, clock, run, *arguments) for run in runs])
    return row | {"error": ours, "onnxruntime_error": theirs}


def minilm(clock: Clock) -> Iterator[dict[str, Any]]:
    path = hf_hub_download(MINILM, "onnx/model_quantized.onnx")
    floats = onnxruntimes(hf_hub_download(MINILM, "onnx/model.onnx"))
    model = rb.load(path, device="cpu")
    runs: list[Any] = [model, onnxruntimes(path)]
    for batch, length in [(1, 16), (1, 128), (8, 128)]:
        ids = token_ids(MINILM, batch, length)
        arguments = [ids, np.ones_like(ids), np.zeros_like(ids)]
        model.warm_up(*arguments)
        yield compare(f"MiniLM int8, {batch} x {length} tokens", runs, floats, arguments, clock)


def smollm2(clock: Clock, folder: Path) -> Iterator[dict[str, Any]]:
    float_path, path = smollm.write(folder)
    model = rb.load(path, device="cpu")
    runs: list[Any] = [model, onnxruntimes(path)]
    ids = token_ids(smollm.REPOSITORY, 1, 128)
    empty = [
        np.zeros([n if isinstance(n, int) else int(n == "batch") for n in port.shape or ()], "f4")
        for port in model.inputs
    ]
    arguments = [ids, np.ones_like(ids), *empty[2:]]
    yield compare("SmolLM2 int4, a prompt of 128 tokens", runs, onnxruntimes(float_path), arguments, clock)

    def token_seconds(run: Run) -> float:
        tokens = plain_loop(run, model.inputs, ids[:, :32], lambda logits: int(np.asarray(logits)[0, -1].argmax()))
        next(tokens)
        return seconds(clock, list, islice(tokens, NEW_TOKENS)) / NEW_TOKENS

    yield times("SmolLM2 int4, a token after 32", [partial(token_seconds, run) for run in runs])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["minilm", "smollm2"])
    parser.add_argument("--folder", type=Path, default=Path("build/models"), help="keeps SmolLM2 as ONNX, in 850 MB")
    parser.add_argument("--processor-time", action="store_true", help="for one thread on a busy machine")
    flags = parser.parse_args()
    clock = time.process_time if flags.processor_time else time.perf_counter
    for name, rows in {"minilm": minilm(clock), "smollm2": smollm2(clock, flags.folder)}.items():
        for row in rows if flags.only in (None, name) else ():
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
