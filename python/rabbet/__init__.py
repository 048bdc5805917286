"""A tensor engine for NVIDIA GPUs."""

from . import _nvidia
from ._core import version

_nvidia.announce_wheels()

__version__ = version()
