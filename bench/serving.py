"""Starts `rabbet serve`, checks every answer that many clients get, and times them beside a direct call.

python bench/serving.py examples/classifier/model.onnx --clients 64 --seconds 600 --replicas 2 --kill

Other flags go to the server. The exit status is 1 if an answer was wrong, refused or late, or if memory grew.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote
from urllib.request import urlopen

import numpy as np
from numpy.typing import NDArray

from rabbet import Device, Model
from rabbet._loading import run_on_arrays
from rabbet._serving import command, flags
from rabbet._serving.tensors import datatype_of

SERVE = "import sys; from rabbet._serving.command import main; sys.exit(main(sys.argv[1:]))"
SAMPLES_A_CLIENT = 4
HANG_S = 60
MEMORY_READINGS = 20
MOST_GROWTH = 0.02  # over the last third of the run

Array = NDArray[Any]


@dataclass
class Sample:
    feed: dict[str, Array]
    expected: Array  # the first output of a direct call
    reach: float = 0  # how far off an answer may be
    request: bytes = b""


@dataclass
class Tally:
    verdicts: Counter[str] = field(default_factory=Counter)
    seconds: list[float] = field(default_factory=list)
    memory: list[int] = field(default_factory=list)


def make_samples(model: Model, shapes: dict[str, tuple[int, ...]], count: int, tolerance: float) -> list[Sample]:
    """Each has inputs of its own, and an answer that no other one's could pass for."""
    generator, samples = np.random.default_rng(0), []
    for _ in range(count):
        feed = {}
        for port in model.inputs:
            dtype, shape = np.dtype(port.dtype), shapes[port.name]
            values = generator.integers(0, 2, shape) if dtype.kind in "biu" else generator.standard_normal(shape)
            feed[port.name] = np.asarray(values, dtype)
        samples.append(Sample(feed, run_on_arrays(model, feed, [0])[0].astype(np.float64).ravel()))
    answers = np.stack([sample.expected for sample in samples])
    for sample in samples:
        nearest = np.sort(np.linalg.norm(answers - sample.expected, axis=1))[1]
        sample.reach = min(tolerance * float(np.linalg.norm(sample.expected)), nearest / 2)
        if not sample.reach > 0:
            sys.exit("two random inputs have the same result, so a mix-up would not show")
    return samples


def request_for(model: Model, name: str, feed: dict[str, Array]) -> bytes:
    inputs = [
        {"name": p.name, "datatype": datatype_of(p), "shape": x.shape, "parameters": {"binary_data_size": x.nbytes}}
        for p, x in zip(model.inputs, feed.values(), strict=True)
    ]
    outputs = [{"name": model.outputs[0].name, "parameters": {"binary_data": True}}]
    text = json.dumps({"inputs": inputs, "outputs": outputs}).encode()
    body = text + b"".join(x.tobytes() for x in feed.values())
    head = f"POST /v2/models/{name}/infer HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n"
    return f"{head}Inference-Header-Content-Length: {len(text)}\r\n\r\n".encode() + body


def time_directly(model: Model, samples: list[Sample]) -> list[float]:
    """From arrays to an array, one call after another."""
    seconds, end = [], time.perf_counter() + 2
    for sample in itertools.takewhile(lambda _: time.perf_counter() < end, itertools.cycle(samples)):
        start = time.perf_counter()
        run_on_arrays(model, sample.feed, [0])
        seconds.append(time.perf_counter() - start)
    return seconds


def read_each(session: int, name: str) -> Iterator[tuple[int, str]]:
    """A file in /proc of each of the server's processes."""
    for path in Path("/proc").glob(f"[0-9]*/{name}"):
        with contextlib.suppress(OSError):  # it has ended
            if os.getsid(pid := int(path.parent.name)) == session:
                yield pid, path.read_text()


def memory_of(session: int) -> int:
    texts = (text for _, text in read_each(session, "smaps_rollup"))
    return sum(int(size) << 10 for text in texts for size in re.findall(r"^Pss: +(\d+)", text, re.MULTILINE))


async def client(port: int, samples: list[Sample], dtype: Any, think: float, end: float, tally: Tally) -> None:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer):
        generator = np.random.default_rng()
        for sample in itertools.takewhile(lambda _: time.monotonic() < end, itertools.cycle(samples)):
            await asyncio.sleep(generator.uniform(0, 2 * think))
            start = time.perf_counter()
            writer.write(sample.request)
            try:
                async with asyncio.timeout(HANG_S):
                    status, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
                    headers = dict(line.lower().split(": ", 1) for line in lines)
                    body = await reader.readexactly(int(headers["content-length"]))
            except TimeoutError:
                tally.verdicts["hung"] += 1
                return
            tally.seconds.append(time.perf_counter() - start)
            if status.split()[1] != "200":
                tally.verdicts[f"refused with {status.split()[1]}"] += 1
                continue
            got = np.frombuffer(body[int(headers["inference-header-content-length"]) :], dtype)
            is_right = got.shape == sample.expected.shape and np.linalg.norm(got - sample.expected) <= sample.reach
            tally.verdicts["right" if is_right else "wrong"] += 1


async def watch(session: int, arguments: argparse.Namespace, tally: Tally) -> None:
    for reading in range(MEMORY_READINGS):
        await asyncio.sleep(arguments.seconds / MEMORY_READINGS)
        tally.memory.append(await asyncio.to_thread(memory_of, session))
        if arguments.kill and reading == MEMORY_READINGS // 4:
            victim = next(pid for pid, text in read_each(session, "cmdline") if re.match("ray::.*Replica", text))
            os.kill(victim, signal.SIGKILL)


async def load(session: int, port: int, samples: list[Sample], dtype: Any, arguments: argparse.Namespace) -> Tally:
    tally, end, count = Tally(), time.monotonic() + arguments.seconds, arguments.clients
    clients = [client(port, samples[n::count], dtype, arguments.think, end, tally) for n in range(count)]
    await asyncio.gather(watch(session, arguments, tally), *clients)
    return tally


def row(name: str, rate: float, seconds: list[float]) -> str:
    p50, p99, longest = np.percentile(seconds, [50, 99, 100]) * 1e3
    return f"| {name} | {rate:,.0f} | {p50:.2f} | {p99:.2f} | {longest:.0f} |"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--think", type=float, default=0, help="a client's mean pause between requests, in seconds")
    parser.add_argument("--kill", action="store_true", help="kill a replica on the way")
    parser.add_argument("--tolerance", type=float, default=1e-4, help="of the relative L2 error; f16 needs 1e-2")
    arguments, words = parser.parse_known_args()
    served = flags.parse(words)
    recipe, protocol, _ = command.prepare(served)
    if recipe.shapes is None:
        sys.exit("give the inputs' sizes with --shape")
    model = recipe.load(Device("auto" if served.device == "all" else served.device))
    samples = make_samples(model, recipe.shapes, SAMPLES_A_CLIENT * arguments.clients, arguments.tolerance)
    for sample in samples:
        sample.request = request_for(model, quote(protocol.name), sample.feed)
    direct = time_directly(model, samples)

    line = [sys.executable, "-c", SERVE, *words, "--port", "0"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True, start_new_session=True) as server:
        try:
            assert server.stdout is not None
            if not (found := re.search(r"http://127.0.0.1:(\d+)", announcement := server.stdout.readline())):
                sys.exit("the server did not start on 127.0.0.1")
            print(announcement, flush=True)
            start = time.perf_counter()
            tally = asyncio.run(load(server.pid, int(found[1]), samples, np.dtype(model.outputs[0].dtype), arguments))
            elapsed = time.perf_counter() - start
            with urlopen(f"{found[0]}/metrics") as response:
                counts = re.findall(
                    r"^rabbet_(?:model_calls|retries|replicas).*", response.read().decode(), re.MULTILINE
                )
        finally:
            server.terminate()

    print("| | Requests/s | Median, ms | p99, ms | Longest, ms |\n|---|---|---|---|---|")
    print(row("Direct calls, one at a time", len(direct) / sum(direct), direct))
    print(row(f"Served, {arguments.clients} clients", tally.verdicts["right"] / elapsed, tally.seconds))
    growth = tally.memory[-1] / tally.memory[2 * MEMORY_READINGS // 3] - 1
    print(f"\nAnswers: {dict(tally.verdicts)}", *counts, sep="\n")
    print(f"Memory of all processes (PSS), MiB: {[size >> 20 for size in tally.memory]}; last third {growth:+.1%}")
    return int(set(tally.verdicts) != {"right"} or growth > MOST_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
