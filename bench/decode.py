"""Times a token of an ONNX decoder at batch 1: in the plain loop, in `generate`, and on the CPU in onnxruntime."""

import argparse
import json
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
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


def onnxruntimes_tokens(path: str, ports: Sequence[rb.Port], prompt: Any) -> Iterator[int]:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(*arguments: Any) -> Any:
        return session.run(None, {port.name: value for port, value in zip(ports, arguments, strict=True)})

    return plain_loop(run, ports, prompt, lambda logits: int(logits[0, -1].argmax()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="with the inputs input_ids, attention_mask, maybe position_ids, and the cache")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--precision", default="f16")
    parser.add_argument("--prompt", type=int, default=512, help="its length")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--generations", type=int, default=0, help="so many more, to see whether memory grows")
    flags = parser.parse_args()
    model = rb.load(flags.model, device=flags.device, precision=flags.precision)
    prompt = np.random.default_rng(0).integers(100, 1000, (1, flags.prompt))

    ways: dict[str, Callable[[], Iterator[Any]]] = {
        "plain loop": lambda: plain_loop(model, model.inputs, prompt, lambda logits: int(rb.argmax(logits[0, -1]))),
        "generate": lambda: model.generate_stream(prompt, max_new_tokens=flags.tokens + 1),
    }
    if flags.device == "cpu":
        ways["onnxruntime"] = lambda: onnxruntimes_tokens(flags.model, model.inputs, prompt)
    first: list[int] = []
    for name, tokens in ways.items():
        for state in ("cold", "warm"):
            chosen, figures = timed(tokens(), flags.tokens)
            first = first or chosen
            row = {"way": name, "state": state, "same_tokens": chosen == first}
            print(json.dumps(row | {key: round(value, 4) for key, value in figures.items()}), flush=True)

    for done in range(1, flags.generations + 1):
        model.generate(prompt, max_new_tokens=flags.tokens)
        if done in (1, flags.generations):
            memory = model.device.memory()
            print(json.dumps({"generations": done, "in_use": memory.in_use, "reserved": memory.reserved}))


if __name__ == "__main__":
    main()
