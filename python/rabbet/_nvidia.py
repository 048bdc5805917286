"""Points the engine to NVIDIA's libraries in this environment, which one of its extras or torch may have brought."""

import os
import re
import sys
from importlib.util import find_spec
from pathlib import Path

VARIABLE = "RABBET_CUDA_ROOTS"
FOLDERS_12 = ["cublas", "cuda_nvrtc", "cufft", "cusolver", "cusparse", "nvjitlink"]
FOLDERS_13 = ["cu13"]


def folders_of(package: str) -> list[Path]:
    """Without importing it."""
    spec = getattr(sys.modules[package], "__spec__", None) if package in sys.modules else find_spec(package)
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or ()]


def announce_wheels() -> None:
    """Puts torch's first and the system's last, so that a torch imported later finds the versions that it expects."""
    torch = folders_of("torch")
    versions = [file.read_text() for folder in torch if (file := folder / "version.py").is_file()]
    has_12 = any(re.search(r"^cuda\b.*=\s*.12\.", text, re.MULTILINE) for text in versions)
    names = ["cudnn", "nccl", *(FOLDERS_12 + FOLDERS_13 if has_12 else FOLDERS_13 + FOLDERS_12)]
    found = [folder for folder in torch if (folder / "lib/libcudnn.so.9").exists()]
    found += [prefix for name in names for folder in folders_of("nvidia") if (prefix := folder / name).is_dir()]
    if Path(sys.prefix, "conda-meta").is_dir():
        found.append(Path(sys.prefix))
    roots = [root for root in os.environ.get(VARIABLE, "").split(os.pathsep) if root] + list(map(str, found))
    if roots:
        os.environ[VARIABLE] = os.pathsep.join(dict.fromkeys(roots))
