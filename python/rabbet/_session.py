"""onnxruntime's InferenceSession, so that a script switches with `import rabbet as ort`."""

import enum
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ._arrays import NUMPY_NAMES, class_of, exact_array
from ._core import Device, Error, Port, ReadLimits
from ._loading import Array, Source, load_source, positions, run_on_arrays

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"

ProviderOptions = Mapping[str, Any]
Provider = str | tuple[str, ProviderOptions]


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass(slots=True)
class SessionOptions:
    """The hints that scripts commonly set. None changes what Rabbet does, and setting any other is an error."""

    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_cpu_mem_arena: bool = True


@dataclass(frozen=True)
class NodeArg:
    """An input or an output. A free size is its name, or None."""

    name: str
    type: str
    shape: list[int | str | None]


def get_available_providers() -> list[str]:
    """Those that work on this machine, best first."""
    return _providers_of(Device("auto"))


def get_device() -> str:
    """Where a session with no `providers` runs: "GPU" or "CPU"."""
    return "CPU" if Device("auto").kind == "cpu" else "GPU"


def set_default_logger_severity(severity: int) -> None:
    """Changes nothing, since Rabbet keeps no log."""
    if severity not in range(5):
        raise ValueError(f"a severity is from 0 to 4, but got {severity!r}")


class InferenceSession:
    """An ONNX model, from a path or from bytes, on the first of `providers` that works."""

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[ProviderOptions] | None = None,
        *,
        precision: str | None = None,
        tune: str = "quick",
        limits: ReadLimits | None = None,
    ) -> None:
        if isinstance(sess_options, Sequence):
            raise TypeError(f"the second argument is sess_options: write providers={sess_options!r}")
        self._device, options = (
            _first_usable(_with_options(providers, provider_options)) if providers else (Device("auto"), {})
        )
        if sess_options is not None and self._device.kind == "cpu":
            _check_threads(sess_options.intra_op_num_threads)
        self._model = load_source(path_or_bytes, self._device, _precision(precision, options), tune, limits)
        self._input_names = [port.name for port in self._model.inputs]
        self._optional_names = {port.name for port in self._model.optional_inputs}
        self._output_names = [port.name for port in self._model.outputs]

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: None = None
    ) -> list[Array]:
        """The named outputs, or all of them. The arrays are the caller's."""
        if run_options is not None:
            raise ValueError("run_options are not supported")
        if isinstance(output_names, str):
            raise TypeError(f"output_names must be a list, such as [{output_names!r}]")
        if not isinstance(input_feed, Mapping):
            raise TypeError(f"the feed must be a dict of {self._input_names}, but got a {class_of(input_feed)}")
        if missing := [name for name in self._input_names if name not in input_feed]:
            raise ValueError(f"the feed lacks the inputs {missing}; it has {list(input_feed)}")
        positions([name for name in input_feed if name not in self._optional_names], self._input_names, "input")
        wanted = positions(output_names or self._output_names, self._output_names, "output")
        return run_on_arrays(self._model, {name: exact_array(value) for name, value in input_feed.items()}, wanted)

    def get_inputs(self) -> list[NodeArg]:
        return [_describe(port) for port in self._model.inputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that a feed may leave out."""
        return [_describe(port) for port in self._model.optional_inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [_describe(port) for port in self._model.outputs]

    def get_providers(self) -> list[str]:
        """The whole model runs on the first. As in onnxruntime, the CPU's is always listed."""
        return _providers_of(self._device)


def _providers_of(device: Device) -> list[str]:
    return [CPU] if device.kind == "cpu" else [CUDA, CPU]


def _with_options(
    providers: Sequence[Provider], options: Sequence[ProviderOptions] | None
) -> list[tuple[str, ProviderOptions]]:
    if isinstance(providers, str):
        raise ValueError(f"providers must be a list, such as [{providers!r}]")
    pairs = [(provider, {}) if isinstance(provider, str) else provider for provider in providers]
    if not options:
        return pairs
    if len(options) != len(pairs):
        raise ValueError(f"there are {len(pairs)} providers, but {len(options)} provider_options")
    return [(name, {**own, **given}) for (name, own), given in zip(pairs, options, strict=True)]


def _first_usable(providers: Sequence[tuple[str, ProviderOptions]]) -> tuple[Device, ProviderOptions]:
    """Warns of each provider that it passes over. The CPU is the last resort, listed or not."""
    chosen: tuple[Device, ProviderOptions] = Device("cpu"), {}
    passed_over = []
    for name, options in providers:
        if name == CPU:
            break
        if name != CUDA:
            passed_over.append(f"Rabbet has no {name}")
            continue
        try:
            device = Device(f"cuda:{int(options.get('device_id', 0))}")
            if device not in Device.all():  # which has warned of the reason
                raise Error(f"no kernel can be compiled for {device}")
        except Error as error:
            passed_over.append(f"{name} is not available ({error})")
            continue
        if ignored := sorted(options.keys() - {"device_id", "use_tf32"}):
            warnings.warn(f"Rabbet ignores the options {ignored} of {name}", RuntimeWarning, stacklevel=3)
        chosen = device, options
        break
    if passed_over:
        warnings.warn(f"{'; '.join(passed_over)}: the model runs on {chosen[0]}", RuntimeWarning, stacklevel=3)
    return chosen


def _precision(given: str | None, options: ProviderOptions) -> str:
    """Unlike in onnxruntime, f32 is exact unless TF32 is asked for."""
    if "use_tf32" not in options:
        return "f32" if given is None else given
    asked = {"0": "f32", "false": "f32", "1": "tf32", "true": "tf32"}.get(str(options["use_tf32"]).lower())
    if asked is None:
        raise ValueError(f"use_tf32 must be 0 or 1, but got {options['use_tf32']!r}")
    if given in ("f32", "tf32") and given != asked:
        raise ValueError(f"precision={given!r} contradicts use_tf32={options['use_tf32']!r}")
    return asked if given is None else given


def _check_threads(asked: int) -> None:
    used = Device("cpu").properties.processors
    if asked not in (0, used):
        message = f"intra_op_num_threads={asked} has no effect: Rabbet uses {used}, which OMP_NUM_THREADS sets"
        warnings.warn(message, RuntimeWarning, stacklevel=3)


def _describe(port: Port) -> NodeArg:
    element = NUMPY_NAMES[port.dtype]
    element = {"float32": "float", "float64": "double"}.get(element, element)
    return NodeArg(port.name, f"tensor({element})", list(port.shape or ()))
