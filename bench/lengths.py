"""What random sequence lengths cost a model that takes token ids and a mask, beside a plan for each length."""

import argparse
import json
import statistics
import time

import numpy as np

import rabbet as rb


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--precision", default="f16")
    parser.add_argument("--calls", type=int, default=1000, help="each with a length from 8 to 512")
    parser.add_argument("--compared", type=int, default=24, help="how many of the last get a plan of their own")
    flags = parser.parse_args()
    lengths = np.random.default_rng(0).integers(8, 513, flags.calls).tolist()
    ranged, exact = (rb.load(flags.model, device=flags.device, precision=flags.precision) for _ in range(2))

    def call_ms(model: rb.Model, length: int) -> float:
        """From the call to its result."""
        arguments = [rb.ones((1, length), "i64", model.device) for _ in model.inputs]
        model.device.synchronize()
        start = time.perf_counter()
        model(*arguments)
        model.device.synchronize()
        return 1e3 * (time.perf_counter() - start)

    times = [call_ms(ranged, length) for length in lengths]
    later = times[len(times) // 2 :]
    row = {"all_calls_s": sum(times) / 1e3, "later_mean_ms": statistics.mean(later), "later_worst_ms": max(later)}
    row["in_use_mb"] = ranged.device.memory().in_use / 1e6

    pairs = []
    for length in lengths[-flags.compared :]:
        exact.warm_up(*(rb.ones((1, length), "i64", exact.device) for _ in exact.inputs))
        rounds = [(call_ms(ranged, length), call_ms(exact, length)) for _ in range(7)]
        pairs.append(np.median(rounds, axis=0))
    row["ranged_ms"], row["exact_ms"] = np.mean(pairs, axis=0)
    row["ratio"] = row["ranged_ms"] / row["exact_ms"]
    print(json.dumps({key: round(float(value), 3) for key, value in row.items()}))


if __name__ == "__main__":
    main()
