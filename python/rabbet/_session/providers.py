"""From onnxruntime's providers and their options to a device, a precision and the caller's stream."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .._core import Device, Error
from .._warnings import warn

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"

ProviderOptions = Mapping[str, Any]
Provider = str | tuple[str, ProviderOptions]

HONOURED = {"device_id", "use_tf32", "user_compute_stream", "has_user_compute_stream"}
# These steer onnxruntime's allocator and its choice of kernels, which Rabbet settles by itself.
HINTS = {
    "arena_extend_strategy",
    "cudnn_conv1d_pad_to_nc1d",
    "cudnn_conv_algo_search",
    "cudnn_conv_use_max_workspace",
    "do_copy_in_default_stream",
    "enable_cuda_graph",
    "prefer_nhwc",
    "tunable_op_enable",
    "tunable_op_tuning_enable",
    "use_ep_level_unified_stream",
}


@dataclass(frozen=True)
class Choice:
    """The provider that runs a model."""

    device: Device
    options: ProviderOptions = field(default_factory=dict)

    def precision(self, given: str | None) -> str | None:
        """Unlike in onnxruntime, f32 is exact unless TF32 is asked for."""
        if "use_tf32" not in self.options:
            return given
        flag = self.options["use_tf32"]
        asked = {"0": "f32", "false": "f32", "1": "tf32", "true": "tf32"}.get(str(flag).lower())
        if asked is None:
            raise ValueError(f"use_tf32 must be 0 or 1, but got {flag!r}")
        if given in ("f32", "tf32") and given != asked:
            raise ValueError(f"precision={given!r} contradicts use_tf32={flag!r}")
        return given or asked

    def user_stream(self) -> int:
        """A cudaStream_t, or 0."""
        handle = str(self.options.get("user_compute_stream", 0))
        if not handle.isdecimal():
            raise ValueError(f"user_compute_stream must be the address of a stream, but got {handle!r}")
        return int(handle)

    def report(self, precision: str | None) -> dict[str, dict[str, str]]:
        """What `get_provider_options` gives, and `set_providers` takes back."""
        if self.device.kind == "cpu":
            return {CPU: {}}
        options = {name: value for name, value in self.options.items() if name in HINTS} | {
            "device_id": self.device.index,
            "use_tf32": int(precision == "tf32"),
            "user_compute_stream": self.user_stream(),
            "has_user_compute_stream": int(self.user_stream() != 0),
        }
        return {CUDA: {name: str(value) for name, value in options.items()}, CPU: {}}


def get_available_providers() -> list[str]:
    """Those that work on this machine, best first."""
    return [CPU] if Device("auto").kind == "cpu" else [CUDA, CPU]


def get_all_providers() -> list[str]:
    return [CUDA, CPU]


def get_device() -> str:
    """Where a session with no `providers` runs: "GPU" or "CPU"."""
    return "CPU" if Device("auto").kind == "cpu" else "GPU"


def choose(providers: Sequence[Provider] | None, given: Sequence[ProviderOptions] | None) -> Choice:
    """The first that works. Warns of each provider that it passes over. The CPU is the last resort, listed or not."""
    if not providers:
        return Choice(Device("auto"))
    chosen = Choice(Device("cpu"))
    passed_over = []
    for name, options in _with_options(providers, given):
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
        if ignored := sorted(options.keys() - HONOURED - HINTS):
            warn(f"Rabbet ignores the options {ignored} of {name}".encode())
        chosen = Choice(device, options)
        break
    if passed_over:
        warn(f"{'; '.join(passed_over)}: the model runs on {chosen.device}".encode())
    return chosen


def _with_options(
    providers: Sequence[Provider], options: Sequence[ProviderOptions] | None
) -> list[tuple[str, ProviderOptions]]:
    if isinstance(providers, str):
        raise ValueError(f"providers must be a list, such as [{providers!r}]")
    pairs = [(provider, {}) if isinstance(provider, str) else provider for provider in providers]
    if not options:
        return pairs
    if isinstance(options, Mapping):
        raise ValueError(f"provider_options must be a list with a dict for each provider, such as [{options!r}]")
    if len(options) != len(pairs):
        raise ValueError(f"there are {len(pairs)} providers, but {len(options)} provider_options")
    return [(name, {**own, **given}) for (name, own), given in zip(pairs, options, strict=True)]
