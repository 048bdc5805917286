"""Points the engine to NVIDIA's wheels, which the extra `rabbet[cuda]` or torch may have installed."""

import os
import sys
from pathlib import Path

VARIABLE = "RABBET_CUDA_ROOTS"


def announce_wheels() -> None:
    """Adds their prefixes to those that the engine searches first. Nothing is loaded until a GPU is used."""
    roots = [root for root in os.environ.get(VARIABLE, "").split(os.pathsep) if root]
    for entry in filter(None, sys.path):
        roots += [str(prefix) for name in ("cu13", "cudnn") if os.path.isdir(prefix := Path(entry, "nvidia", name))]  # noqa: PTH112
    if roots:
        os.environ[VARIABLE] = os.pathsep.join(dict.fromkeys(roots))
