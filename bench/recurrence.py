"""Times recurrent layers on a GPU, beside torch's cuDNN layers in a CUDA graph."""

import argparse
import copy
import json
import tempfile
import warnings
from pathlib import Path

import torch
from torch import nn

import rabbet as rb
from peers import capture
from timing import cuda_clock, median_ms, synchronized_clock

# The layer, its inputs and units, the batch and the steps. Each has two bidirectional layers.
CASES = ["LSTM,128,256,32,128", "GRU,128,256,32,128", "LSTM,128,128,1,512", "LSTM,256,512,32,128"]
CASES += ["LSTM,128,256,256,128", "LSTM,512,1024,32,128"]
DTYPES = {"f16": torch.float16, "f32": torch.float32}


def measure(case: str, dtype: torch.dtype) -> dict[str, float]:
    kind, *sizes = case.split(",")
    inputs, units, batch, steps = map(int, sizes)
    layer = getattr(nn, kind)(inputs, units, 2, bidirectional=True).to("cuda", dtype).eval()
    x = torch.randn(steps, batch, inputs, device="cuda", dtype=dtype)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(layer, (x,), Path(folder, "model.onnx"), dynamo=False, opset_version=17)
        model = rb.load(Path(folder, "model.onnx"), device="cuda")
    given = rb.from_dlpack(x)
    expected = copy.deepcopy(layer).double()(x.double())[0]

    rabbets_clock = synchronized_clock(model.device.synchronize)
    row = {"error": float((torch.from_dlpack(model(given)[0]) - expected).norm() / expected.norm())}
    graph, _ = capture(lambda: layer(x)[0])
    row |= {"cudnn_ms": median_ms(graph.replay, cuda_clock), "ms": median_ms(lambda: model(given), rabbets_clock)}
    return row | {"speed_up": row["cudnn_ms"] / row["ms"], "steps": len(model.explain(given).steps)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--dtype", choices=DTYPES, default="f16")
    flags = parser.parse_args()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    for case in flags.cases:
        figures = {key: float(f"{value:.3g}") for key, value in measure(case, DTYPES[flags.dtype]).items()}
        print(json.dumps({"case": case} | figures), flush=True)


if __name__ == "__main__":
    main()
