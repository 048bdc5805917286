"""Makes `import onnxruntime` give the stand-in, for libraries that import it themselves."""

import importlib.machinery
import importlib.metadata
import importlib.util
import os
import sys
import types
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from .._arrays import NUMPY_NAMES, numpy_dtype
from .._core import DType, Error
from .._functions import check_options
from . import binding, options, process, providers, session, values

VERSION = "1.30.0"  # of the onnxruntime that the tests compare with

PUBLIC: list[Any] = [
    binding.IOBinding,
    options.ExecutionMode,
    options.ExecutionOrder,
    options.GraphOptimizationLevel,
    options.RunOptions,
    options.SessionOptions,
    process.disable_telemetry_events,
    process.preload_dlls,
    process.set_default_logger_severity,
    process.set_default_logger_verbosity,
    providers.get_all_providers,
    providers.get_available_providers,
    providers.get_device,
    session.ModelMetadata,
    session.NodeArg,
    values.OrtValue,
]
# Rabbet has one class for all of these.
ERRORS = [
    "EPFail",
    "EngineError",
    "Fail",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "NoSuchFile",
    "NotImplemented",
    "RuntimeException",
]

_defaults: dict[str, Any] = {}


class InferenceSession(session.InferenceSession):
    """With the defaults that `replace_onnxruntime` was given, since a library passes none of Rabbet's options."""

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **{**_defaults, **named})


class TypeHelper:
    """What optimum takes from `onnxruntime.transformers.io_binding_helper`."""

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> type:
        scalar: type = numpy_dtype(_dtype_named(ort_type)).type
        return scalar

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        import torch

        return getattr(torch, NUMPY_NAMES[_dtype_named(ort_type)])


class Distribution(importlib.metadata.Distribution):
    def __init__(self, name: str) -> None:
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {VERSION}\nSummary: Rabbet's stand-in\n"
        self._files = {"METADATA": metadata, "top_level.txt": "onnxruntime\n"}

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent / path


class Finder(importlib.metadata.DistributionFinder):
    """Answers `importlib.metadata`. Some libraries offer a GPU only if they find onnxruntime-gpu."""

    def find_spec(self, *arguments: object) -> None:
        return None

    def find_distributions(self, context: Any = None) -> Iterator[Distribution]:
        name = (getattr(context, "name", None) or "onnxruntime").lower().replace("_", "-")
        if name in ("onnxruntime", "onnxruntime-gpu"):
            yield Distribution(name)


def replace_onnxruntime(*, precision: str | None = None, tune: str | None = None) -> None:
    """From now on, `import onnxruntime` gives Rabbet's stand-in. The options are the defaults of its sessions."""
    given: Any = {name: value for name, value in (("precision", precision), ("tune", tune)) if value is not None}
    check_options(given)
    imported = sys.modules.get("onnxruntime")
    if imported is not None and getattr(imported, "InferenceSession", None) is not InferenceSession:
        raise Error("onnxruntime is imported already: call replace_onnxruntime() before importing what uses it")
    _defaults.clear()
    _defaults.update(given)
    if imported is None:
        _add_modules()
        sys.meta_path.insert(0, Finder())


def _add_modules() -> None:
    # An installed onnxruntime goes on serving its tools that are plain Python, such as `onnxruntime.quantization`.
    installed = importlib.util.find_spec("onnxruntime")
    folders = list(installed.submodule_search_locations or ()) if installed else []
    public = {member.__name__: member for member in (*PUBLIC, InferenceSession)}
    _add("onnxruntime", public | {"__version__": VERSION}, folders)
    _add("onnxruntime.capi", {})
    for name in "_pybind_state", "onnxruntime_pybind11_state", "onnxruntime_inference_collection":
        _add(f"onnxruntime.capi.{name}", public | dict.fromkeys(ERRORS, Error))
    if importlib.util.find_spec("onnxruntime.transformers") is None:
        _add("onnxruntime.transformers", {})
        _add("onnxruntime.transformers.io_binding_helper", {"TypeHelper": TypeHelper})


def _add(name: str, members: dict[str, Any], folders: Sequence[str] = ()) -> None:
    module = types.ModuleType(name, "Rabbet's stand-in for onnxruntime.")
    module.__spec__ = importlib.machinery.ModuleSpec(name, None, origin=__file__, is_package=True)
    module.__spec__.submodule_search_locations = module.__path__ = list(folders)
    vars(module).update(members, __file__=__file__, __package__=name)
    sys.modules[name] = module
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)


def _dtype_named(ort_type: str) -> DType:
    for dtype, name in values.TYPE_NAMES.items():
        if name == ort_type:
            return dtype
    raise ValueError(f"Rabbet has no type {ort_type!r}")
