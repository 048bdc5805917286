"""Times quantised networks on the GPU, beside Rabbet's own f16 and the best f16 PyTorch peer.

onnxruntime's quantiser makes the INT8 files, as QDQ with a scale for each channel, and `rabbet.quantize` the FP8 ones.
Each error is the worst item's, against the float model in f32. onnxruntime's is that of the same file on the CPU.
"""

import argparse
import json
import logging
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from onnxruntime import quantization

import rabbet as rb
from floors import measure_ceilings
from survey import case_in, measure, network, prepare


class Samples(quantization.CalibrationDataReader):
    def __init__(self, samples: list[dict[str, np.ndarray]]) -> None:
        self.samples = iter(samples)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.samples, None)


def quantize(case: str, folder: Path, with_peers: bool) -> None:
    """Writes a case's files, with its peers' milliseconds and onnxruntime's error."""
    name, _, kind = case.partition("/")
    peers = prepare(name, folder, "f16", with_peers and kind == "int8")
    source, target = folder / "model.onnx", folder / "quantized.onnx"
    inputs = {port.name: np.load(folder / f"{port.name}.npy") for port in rb.load(source, device="cpu").inputs}
    samples = [{key: value[-i - 2 :][:2] for key, value in inputs.items()} for i in range(0, 8, 2)]
    if kind == "int8":
        logging.disable(logging.WARNING)
        quantization.quantize_static(source, target, Samples(samples), per_channel=True)
    else:
        rb.quantize(source, samples, to=kind, out=target, measure=False, device="cpu")
    error = case_in(folder, list(inputs), "f16").error_of(onnxruntime.InferenceSession(target).run(None, inputs)[0])
    (folder / "known.json").write_text(json.dumps({"peer": min(peers.values(), default=np.nan), "error": error}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    usual = ["resnet50/int8", "bert_base/fp8", "vit_b16/fp8"]
    parser.add_argument("cases", nargs="*", default=usual, metavar="NETWORK[:BATCH]/int8|fp8")
    parser.add_argument("--precision", default="f16", help="of what is left in floats")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--steps", type=int, default=3, help="how many to list for each network")
    parser.add_argument(
        "--folder", type=Path, help="keeps the files and the peers' times, for the next run on this GPU"
    )
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="rabbet-quantized-") as scratch:
        folders = {case: (flags.folder or Path(scratch)) / case for case in flags.cases}
        missing = [case for case, folder in folders.items() if not (folder / "known.json").exists()]
        with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            for job in [pool.submit(quantize, case, folders[case], not flags.no_peers) for case in missing]:
                job.result()
        ceilings = measure_ceilings()
        print(torch.cuda.get_device_name(), end="\n\n")
        print("| Case | Batch | ms | Items/s | f16, ms | Gain | Peer, ms | Gain | Error | onnxruntime's | Build, s |")
        print("|---" * 11 + "|")
        for case, folder in folders.items():
            known, batch = json.loads((folder / "known.json").read_text()), network(case.partition("/")[0])[1]
            row, steps = measure(folder, {"precision": flags.precision}, ceilings, flags.steps, "quantized.onnx")
            ms, f16, peer = row["ms"], measure(folder, {"precision": "f16"}, ceilings, 0)[0]["ms"], known["peer"]
            times = f"{ms:.3f} | {1000 * batch / ms:,.0f} | {f16:.3f} | {f16 / ms:.2f} | {peer:.3f} | {peer / ms:.2f}"
            errors = f"{row['error']:.3f} | {known['error']:.3f}"
            print(f"| {case} | {batch} | {times} | {errors} | {row['build_s']:.1f} |", flush=True)
            print(*(f"  {step}" for step in steps), sep="\n", file=sys.stderr, flush=True)


if __name__ == "__main__":
    main()
