"""Turns a float ONNX model into a quantised one. This file and those that it imports do without the onnx package."""

import importlib.util
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from .._arrays import PathLike
from .._core import Device, ReadLimits
from .images import ImageOptions
from .report import QuantizationReport
from .request import Data, Request


def quantize(
    model: PathLike,
    data: Data = None,
    *,
    to: Literal["int8", "fp8", "int4"] | str,
    out: PathLike,
    max_error: float | None = None,
    keep: Sequence[str] = (),
    outputs: Sequence[str] = (),
    measure: bool = True,
    symmetric: bool = False,
    images: ImageOptions | None = None,
    device: Device | str = "auto",
    limits: ReadLimits | None = None,
    progress: bool = False,
) -> QuantizationReport:
    """Writes a quantised copy of an ONNX file to `out`, and says how far its results are from the original's.

    `data` is a file, a folder, an array, a dict of those by input name, or any iterable of such. int4 needs none.
    The layers named in `keep` stay in floats, and so do as many more as it takes to meet `max_error`, a relative L2
    error of the `outputs`. `measure=False` skips the comparison. `progress` shows a bar if stderr is a terminal.
    `symmetric` writes int4 with no zero points, which is smaller and less accurate.
    """
    if to not in ("int8", "fp8", "int4"):
        raise ValueError(f"to must be 'int8', 'fp8' or 'int4', but got {to!r}")
    if max_error is not None and not 0 < max_error < math.inf:
        raise ValueError(f"max_error must be a positive number, but got {max_error!r}")
    if max_error is not None and not measure:
        raise ValueError("max_error cannot be met with measure=False")
    if isinstance(keep, str) or isinstance(outputs, str):
        raise TypeError("keep and outputs must be lists of names")
    if unknown := sorted((images or {}).keys() - ImageOptions.__optional_keys__):
        raise TypeError(f"unknown image option '{unknown[0]}': expected {', '.join(ImageOptions.__annotations__)}")
    if importlib.util.find_spec("onnx") is None:
        raise ModuleNotFoundError("quantize needs the onnx package: pip install 'rabbet[onnx]'", name="onnx")
    from .pipeline import fulfil

    return fulfil(
        Request(
            model=Path(model),
            data=data,
            to=to,
            out=Path(out),
            max_error=max_error,
            keep=keep,
            outputs=outputs,
            measure=measure,
            symmetric=symmetric,
            images=images or {},
            device=Device(device),
            limits=limits or ReadLimits(),
            progress=progress,
        )
    )
