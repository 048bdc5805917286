"""Times a token of an ONNX decoder at batch 1: in the plain loop, in `generate`, and on the CPU in onnxruntime."""

import argparse
import gc
import json
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

import rabbet as rb

Run = Callable[..., Sequence[Any]]


def plain_loop(run: Run, ports: Sequence[rb.Port], ids: Any, likeliest: Callable[[Any], int]) -> Iterator[int]:
    """Each token goes through the host, as do the mask and the positions."""
    past: Sequence[Any] = [
        np.asarray(rb.empty([1, *(size if isinstance(size, int) else 0 for size in port.shape[1:])], port.dtype))
        for port in ports
        if port.shape and "past" in port.name
    ]
    has_positions, held = any(port.name == "position_ids" for port in ports), 0
    while True:
        total = held + ids.shape[1]
        positions = [np.arange(held, total)[None]] if has_positions else []
        logits, *past = run(ids, np.ones((1, total), np.int64), *positions, *past)
        token = likeliest(logits)
        yield token
        ids, held = np.array([[token]]), total


def timed(tokens: Iterator[Any], count: int) -> tuple[list[int], dict[str, float]]:
    chosen, times = [], []
    start = time.perf_counter()
    for token in islice(tokens, count + 1):
        chosen.append(int(token))
        times.append(1e3 * (time.perf_counter() - start))
        start = time.perf_counter()
    prompt, *steps = times
    figures = {"median_ms": statistics.median(steps), "mean_ms": statistics.mean(steps), "worst_ms": max(steps)}
    return chosen, {"prompt_ms": prompt, **figures, "worst_at": int(np.argmax(steps))}


def onnxruntimes_run(path: str, ports: Sequence[rb.Port]) -> Run:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(*arguments: Any) -> Any:
        return session.run(None, {port.name: value for port, value in zip(ports, arguments, strict=True)})

    return run


def first_logits(loop: Callable[[Callable[[Any], int]], Iterator[int]], count: int) -> Any:
    """Those of the prompt's last token and of the steps after it, which all take the same token."""
    rows = []

    def record(logits: Any) -> int:
        last = logits[0, -1]
        rows.append(np.array(last.to("cpu") if isinstance(last, rb.Tensor) else last, np.float64))
        return 100

    list(islice(loop(record), count))
    return np.stack(rows)


def measure(path: str, weights: str, prompt: Any, flags: argparse.Namespace) -> tuple[float, int]:
    """Prints the figures, and returns those of `generate`: milliseconds a token, and the device's bytes in use."""
    model = rb.load(path, device=flags.device, precision=flags.precision)
    ways: dict[str, Callable[[], Iterator[Any]]] = {
        "generate": lambda: model.generate_stream(prompt, max_new_tokens=flags.tokens + 1),
        "plain loop": lambda: plain_loop(model, model.inputs, prompt, lambda logits: int(rb.argmax(logits[0, -1]))),
    }
    if flags.device == "cpu":
        ways["onnxruntime"] = lambda: plain_loop(
            onnxruntimes_run(path, model.inputs), model.inputs, prompt, lambda logits: int(logits[0, -1].argmax())
        )
    first: list[int] = []
    results = {}
    for name, tokens in ways.items():
        for state in ("cold", "warm"):
            chosen, figures = timed(tokens(), flags.tokens)
            first = first or chosen
            memory = model.device.memory()
            results[name] = figures["median_ms"], memory.in_use
            row: dict[str, Any] = {"weights": weights, "way": name, "state": state, "same_tokens": chosen == first}
            row |= {key: round(value, 4) for key, value in figures.items()}
            print(json.dumps(row | {"in_use": memory.in_use, "reserved": memory.reserved}), flush=True)

    for done in range(1, flags.generations + 1):
        model.generate(prompt, max_new_tokens=flags.tokens)
        if done in (1, flags.generations):
            memory = model.device.memory()
            print(json.dumps({"generations": done, "in_use": memory.in_use, "reserved": memory.reserved}))

    if weights == "int4":  # onnxruntime turns the same codes into floats, on the CPU
        runs = (model, onnxruntimes_run(path, model.inputs))
        got, want = (first_logits(partial(plain_loop, run, model.inputs, prompt), 2) for run in runs)
        errors = np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)
        print(json.dumps({"weights": weights, "prompt_error": errors[0], "step_error": errors[1]}), flush=True)
    return results["generate"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="with the inputs input_ids, attention_mask, maybe position_ids, and the cache")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--precision", default="f16")
    parser.add_argument("--prompt", type=int, default=512, help="its length")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--generations", type=int, default=0, help="so many more, to see whether memory grows")
    parser.add_argument(
        "--int4", metavar="FILE", help="also the model in int4, which is written there if it is missing"
    )
    flags = parser.parse_args()
    prompt = np.random.default_rng(0).integers(100, 1000, (1, flags.prompt))
    if flags.int4 and not Path(flags.int4).exists():
        rb.quantize(flags.model, to="int4", out=flags.int4, device="cpu")

    float_ms, float_bytes = measure(flags.model, "float", prompt, flags)
    if flags.int4:
        gc.collect()
        rb.Device(flags.device).trim_memory()
        int4_ms, int4_bytes = measure(flags.int4, "int4", prompt, flags)
        print(json.dumps({"gain": round(float_ms / int4_ms, 3), "memory_share": round(int4_bytes / float_bytes, 3)}))


if __name__ == "__main__":
    main()
