"""The steps of `quantize`, in order."""

import fnmatch
import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from .._core import Error
from .._engines import unpack
from .accuracy import Judge, fewest_to_keep, judged_outputs
from .balancing import balance
from .calibration import observe
from .data import Calls
from .destination import Destination
from .forms import EightBits, Form, FourBits
from .layers import Layer, find_layers, refuse_quantized
from .network import Network
from .preparation import fold_batch_norms, raise_opset
from .report import QuantizationReport
from .request import Request
from .sources import collect

OPSET_WITH_WHERE = 9
OPSET_WITH_CHANNEL_SCALES = 13
OPSET_WITH_F16_SCALES = 19
OPSET_WITH_OUTPUT_DTYPE = 21


def fulfil(request: Request) -> QuantizationReport:
    destination = Destination(request.out)
    try:
        with destination.scratch() as scratch:
            return quantize_in(scratch, destination, request)
    except OSError as error:
        raise Error(f"{error.filename or request.out}: {error.strerror or error}") from None
    finally:
        request.show("")


def quantize_in(scratch: Path, destination: Destination, request: Request) -> QuantizationReport:
    request.show("loading")
    original = request.load(request.model)  # first, since it checks the file and where its weights may lie
    outputs = judged_outputs(original, request.outputs)
    if not original.inputs:
        raise Error(f"{request.model}: has no inputs")
    samples = list(collect(request.data, [port.name for port in original.inputs], scratch))
    if not samples and (request.to != "int4" or request.max_error is not None):
        purpose = "a limit on the error needs data" if request.to == "int4" else f"{request.to} needs calibration data"
        raise Error(f"{purpose}: give some typical inputs, such as a folder of images or .npy files")
    network = Network(unpack(request.model, scratch / "engine") if original.engine else request.model, scratch)
    destination.refuse_overwriting(
        [request.model, *network.files, *(file for sample in samples for file in sample.files())]
    )
    refuse_quantized(network)
    calls = Calls(samples, original, request)
    found, skipped = prepare(network, request.to)
    kept = named_layers(found, request.keep)
    layers = [layer for layer in found if layer not in kept]
    if not layers:
        causes = "; ".join(dict.fromkeys(skipped.values())) or "it has no Conv, MatMul or Gemm with constant weights"
        raise Error(f"{request.model}: has nothing to quantise: {'every layer is to be kept' if kept else causes}")

    form = calibrated(network, layers, calls, request)
    for layer in request.track("rounding weights", layers):
        form.round_weight(layer)

    errors: dict[str, float] = {}
    ranking: dict[Layer, float] = {}
    if samples and request.measure:
        judge = Judge(original, outputs, form, calls, request)
        ranking = judge.rank(layers)
        worst, errors = layers_to_keep(judge, layers, ranking, request.max_error)
        kept += worst
        layers = [layer for layer in layers if layer not in worst]

    request.show("writing")
    float_bytes = sum(file.stat().st_size for file in network.files)
    return QuantizationReport(
        out=str(request.out),
        to=request.to,
        float_bytes=float_bytes,
        quantized_bytes=destination.write(network.variant(form.nodes(layers)), scratch),
        quantized=[layer.name for layer in layers],
        kept=[layer.name for layer in kept],
        skipped=skipped,
        error=max(errors.values(), default=None),
        output_errors=errors,
        layer_errors={layer.name: error for layer, error in ranking.items()},
    )


def prepare(network: Network, to: str) -> tuple[list[Layer], dict[str, str]]:
    if to != "int4":
        fold_batch_norms(network)
    layers, skipped = find_layers(network, to)
    if not layers:
        return layers, skipped
    if to == "int4":
        raise_opset(network, OPSET_WITH_WHERE)
    elif to == "fp8":
        raise_opset(network, OPSET_WITH_OUTPUT_DTYPE)
    elif any(layer.dtype == np.float16 for layer in layers):
        raise_opset(network, OPSET_WITH_F16_SCALES)
    else:
        raise_opset(network, OPSET_WITH_CHANNEL_SCALES)
    return find_layers(network, to)


def calibrated(network: Network, layers: Sequence[Layer], calls: Calls, request: Request) -> Form:
    if request.to == "int4":
        products = [layer for layer in layers if layer.node.op_type != "Gather"]
        seen = observe(network, products, calls, request, {}) if products and len(calls) else {}
        return FourBits(network, seen, request.symmetric)
    seen = observe(network, layers, calls, request, {})
    factors = balance(network, layers, seen) if request.to == "int8" else {}
    if factors:
        seen |= observe(network, [layer for layer in layers if layer.input in factors], calls, request, factors)
    return EightBits(network, request.to, layers, seen, factors)


def named_layers(layers: Sequence[Layer], patterns: Sequence[str]) -> list[Layer]:
    def matches(layer: Layer, pattern: str) -> bool:
        return layer.name == pattern or fnmatch.fnmatchcase(layer.name, pattern)

    for pattern in patterns:
        if layers and not any(matches(layer, pattern) for layer in layers):
            raise Error(f"there is no layer '{pattern}' to keep; layers have names such as '{layers[0].name}'")
    return [layer for layer in layers if any(matches(layer, pattern) for pattern in patterns)]


def layers_to_keep(
    judge: Judge, layers: Sequence[Layer], ranking: dict[Layer, float], limit: float | None
) -> tuple[list[Layer], dict[str, float]]:
    """And the errors of the outputs without them."""
    worst = list(ranking)

    @functools.cache
    def errors_without(count: int) -> dict[str, float]:
        return judge.errors([layer for layer in layers if layer not in worst[:count]])

    def error_without(count: int) -> float:
        return max(errors_without(count).values())

    count = 0 if limit is None else fewest_to_keep(list(ranking.values()), error_without, limit)
    if count == len(layers):
        least = error_without(count - 1)
        raise Error(f"an error of {limit:g} cannot be met: quantising only '{worst[-1].name}' gives {least:.3g}")
    return worst[:count], errors_without(count)
