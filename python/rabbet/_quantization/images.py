"""Fits a picture to whatever an image model declares, by the rules of `rabbet run`."""

from collections.abc import Sequence
from typing import Any, Literal, TypedDict

import numpy as np

from .._core import Error, Port, Tensor, preprocess_image
from .._loading import Array

USUAL_SIDE = 224


class ImageOptions(TypedDict, total=False):
    """The command's flags for images. The defaults are ImageNet's."""

    size: Sequence[int]  # height and width
    crop: float
    stretch: bool
    resample: Literal["nearest", "linear", "cubic"] | str
    bgr: bool
    white: float
    mean: Sequence[float]
    std: Sequence[float]


def fixed_sizes(port: Port) -> list[int | None] | None:
    return None if port.shape is None else [size if isinstance(size, int) else None for size in port.shape]


def image_argument(image: Tensor, port: Port, options: ImageOptions) -> Array:
    """With a batch axis of one row, if the input has four axes."""
    sizes = [None] * 4 if (declared := fixed_sizes(port)) is None else declared
    axes = sizes[-3:]
    last = len(axes) == 3 and axes[0] not in (1, 3) and axes[2] in (1, 3)
    takes_pixels = port.dtype in ("u8", "f16", "bf16", "f32", "f64")
    if len(sizes) not in (3, 4) or not takes_pixels or axes[2 if last else 0] not in (None, 1, 3):
        raise Error(f"an image does not fit {port}: it needs floats or u8, as [batch,]C,H,W or [batch,]H,W,C")
    channels, sides = (axes[2], axes[:2]) if last else (axes[0], axes[1:])
    asked = options.get("size") or [USUAL_SIDE if side is None else side for side in sides]
    if len(asked) != 2 or any(side not in (None, wanted) for side, wanted in zip(sides, asked, strict=True)):
        raise Error(f"the size {'x'.join(map(str, asked))} does not fit {port}")
    # A free axis before a fixed height and width is a batch of gray images.
    gray = channels == 1 or (len(sizes) == 3 and channels is None and None not in sides)

    names = {"resample": "mode", "std": "deviation"}
    settings: dict[str, Any] = {names.get(key, key): value for key, value in options.items()}
    settings.pop("size", None)
    colors = "bgr" if settings.pop("bgr", False) else "rgb"
    if port.dtype == "u8":  # such a model normalises the pixels itself
        if options.get("mean") or options.get("std"):
            raise Error(f"input '{port.name}' is u8, which takes no mean or std")
        settings |= {"white": 255, "mean": [0], "deviation": [1]}
    settings |= {"height": asked[0], "width": asked[1], "colors": "gray" if gray else colors, "channels_last": last}
    pixels = np.asarray(preprocess_image(image, **settings))
    if port.dtype == "u8":
        pixels = pixels.round().clip(0, 255)
    return pixels if len(sizes) == 3 else pixels[None]
