"""Points the engine to NVIDIA's wheels, which the extra `rabbet[cuda]` or torch may have installed."""

import os
from importlib.util import find_spec
from pathlib import Path

VARIABLE = "RABBET_CUDA_ROOTS"


def announce_wheels() -> None:
    """Puts them before the system's libraries, so that a torch imported later finds the versions that it expects."""
    roots = [root for root in os.environ.get(VARIABLE, "").split(os.pathsep) if root]
    package = find_spec("nvidia")
    for folder in (package and package.submodule_search_locations) or ():
        roots += [str(prefix) for name in ("cu13", "cudnn") if (prefix := Path(folder, name)).is_dir()]
    if roots:
        os.environ[VARIABLE] = os.pathsep.join(dict.fromkeys(roots))
