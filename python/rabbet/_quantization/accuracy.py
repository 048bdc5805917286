"""Measures the error of a quantised model, finds the layers that cause it, and picks those to keep in floats."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from onnx import TensorProto, helper

from .._core import Error
from .._functions import Model
from .._loading import Array
from .data import Calls
from .forms import Form
from .layers import Layer
from .request import Request

ROWS_FOR_RANKING = 4
GUESSES = 3  # before the search falls back on halving


class Distance:
    """Of each output from the float model's, over many calls: relative L2, or the share of integers that differ."""

    def __init__(self) -> None:
        self._sums: dict[str, Array] = {}
        self._floats: set[str] = set()

    def add(self, results: Mapping[str, Array], expected: Mapping[str, Array]) -> None:
        for name, truth in expected.items():
            result = results[name]
            comparable = result.shape == truth.shape  # a detector may find more boxes, which counts as all wrong
            if truth.dtype.kind in "iub":
                whole: float = truth.size
                wrong = float(np.count_nonzero(result != truth)) if comparable else max(whole, 1)
            else:
                self._floats.add(name)
                finite = np.isfinite(truth)  # masked logits are infinite in both
                whole = squared_norm(truth[finite])
                wrong = squared_norm(result[finite] - truth[finite]) if comparable else whole
            self._sums[name] = self._sums.get(name, 0) + np.array([wrong, whole])

    def by_output(self) -> dict[str, float]:
        errors = {}
        for name, (wrong, whole) in self._sums.items():
            share = 0.0 if wrong == 0 else float(wrong / whole) if whole and np.isfinite(wrong) else math.inf
            errors[name] = math.sqrt(share) if name in self._floats else share
        return errors


def squared_norm(values: Array) -> float:
    return float(np.einsum("i,i", values, values, dtype=np.float64))


def judged_outputs(model: Model, asked: Sequence[str]) -> list[str]:
    """By default the float ones, less a decoder's cache."""
    names = [port.name for port in model.outputs]
    if unknown := [name for name in asked if name not in names]:
        raise Error(f"there is no output '{unknown[0]}': the model gives {', '.join(names)}")
    floats = [port.name for port in model.outputs if port.dtype in ("f16", "bf16", "f32", "f64")]
    return list(asked) or [name for name in floats if not name.startswith("present")] or names


class Judge:
    def __init__(self, original: Model, outputs: Sequence[str], form: Form, calls: Calls, request: Request) -> None:
        self._original = original
        self._outputs = outputs
        self._form = form
        self._calls = calls
        self._request = request

    def errors(self, layers: Sequence[Layer]) -> dict[str, float]:
        """Of each output, on all the data, with these layers quantised."""
        network = self._form.network
        model = self._request.load(network.draft(network.variant(self._form.nodes(layers))))
        distance = Distance()
        for call in self._request.track("measuring", self._calls):
            distance.add(call.run(model, self._outputs), call.run(self._original, self._outputs))
        return distance.by_output()

    def rank(self, layers: Sequence[Layer]) -> dict[Layer, float]:
        """The error of each layer alone, the worst first. One plan serves all: an input says which is quantised."""
        network = self._form.network
        choice = network.fresh_name("quantized_layer")
        parts = {}
        for index, layer in enumerate(layers):
            chosen, exact, rounded = (network.fresh_name(f"{layer.output}_{end}") for end in ("chosen", "a", "b"))
            original = helper.make_node(layer.node.op_type, layer.node.input, [exact])
            original.attribute.extend(layer.node.attribute)
            parts[layer.output] = [
                original,
                *self._form.alone(layer, rounded),
                helper.make_node("Equal", [choice, network.add_constant(chosen, np.array([index]))], [chosen]),
                helper.make_node("Where", [chosen, rounded, exact], [layer.output]),
            ]
        nodes = [part for node in network.nodes for part in parts.get(node.output[0], [node])]
        port = helper.make_tensor_value_info(choice, TensorProto.INT64, [1])
        model = self._request.load(network.draft(network.variant(nodes, more_inputs=[port])))

        calls = self._calls.few(ROWS_FOR_RANKING)
        expected = [call.run(model, self._outputs, {choice: np.array([-1])}) for call in calls]
        errors = {}
        for index, layer in enumerate(self._request.track("ranking layers", layers)):
            distance = Distance()
            for call, truth in zip(calls, expected, strict=True):
                distance.add(call.run(model, self._outputs, {choice: np.array([index])}), truth)
            errors[layer] = max(distance.by_output().values())
        return dict(sorted(errors.items(), key=lambda entry: -entry[1]))


def fewest_to_keep(alone: Sequence[float], error_without: Callable[[int], float], limit: float) -> int:
    """How many of the worst layers must stay in floats. The layers' errors add up roughly in squares."""
    remaining = np.sqrt(np.cumsum(np.square(alone)[::-1])[::-1])
    failing, passing, count, tries = -1, len(alone), 0, 0
    while passing - failing > 1:
        error = error_without(count)
        failing, passing = (failing, count) if error <= limit else (count, passing)
        tries += 1
        if tries <= GUESSES and 0 < remaining[count] < math.inf and error < math.inf:
            guess = int(np.count_nonzero(remaining * (error / remaining[count]) > limit))
        else:
            guess = (failing + passing) // 2
        count = min(max(guess, failing + 1), passing - 1)
    return passing
