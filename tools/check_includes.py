"""Checks that includes point the way the layout says: see docs/building.md."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# Under src/, a folder includes only itself and the folders before it.
LAYERS = ["core", "graph", "passes", "plan", "backends", "api", "formats"]
# These use the public API alone, apart from the folder named beside them.
API_USERS = {
    "include": "include",
    "support": "support",
    "cli": "cli",
    "python": "python",
    "plugin": "plugin",
    "bench": "bench",
    "examples": "examples",
    "src/formats/onnx": "src/formats",
    "src/c_api": "src/c_api",
}
# The importer and the IMPORTERS may include these too: they show nothing of the engine.
IMPORTER_HEADERS = {
    Path(f"src/api/{name}.h") for name in ["segmented", "cubic", "attention", "recurrence", "sizes", "quantization"]
}
IMPORTERS = {Path("python/src/tracing.cpp"), Path("src/c_api/check.cpp")}
GPU_BACK_END = Path("src/backends/cuda")
# Its other folders are providers, which do not include each other.
GPU_SHARED_FOLDERS = {"codegen", "runtime"}
SUFFIXES = {".cpp", ".h", ".cu", ".cuh"}
INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')
VENDOR_HEADER = re.compile(r"cuda|cudnn|cublas|cufft|cusolver|nvrtc|nccl|dnnl|oneapi/")


def resolve(root: Path, source: Path, name: str) -> Path | None:
    """The project's file that an include names, relative to the root. None for anyone else's."""
    for folder in (source.parent, "src", "include", "support", "."):
        path = (root / folder / name).resolve()
        if path.is_file() and path.is_relative_to(root):
            return path.relative_to(root)
    return None


def layer(path: Path) -> int | None:
    in_layer = path.parts[0] == "src" and path.parts[1] in LAYERS
    return LAYERS.index(path.parts[1]) if in_layer else None


def gpu_provider(path: Path) -> str | None:
    folders = path.parent.relative_to(GPU_BACK_END).parts if path.is_relative_to(GPU_BACK_END) else ()
    return folders[0] if folders and folders[0] not in GPU_SHARED_FOLDERS else None


def objection(root: Path, source: Path, name: str) -> str | None:
    target = resolve(root, source, name)
    if target is None:
        leaks = source.is_relative_to("include") and VENDOR_HEADER.match(name)
        return "a public header may not include a back end's library" if leaks else None
    imports_models = source.is_relative_to("src/formats") or source in IMPORTERS
    if target.is_relative_to("include") or (target in IMPORTER_HEADERS and imports_models):
        return None
    if target.is_relative_to("support"):
        return None if source.parts[0] in ("src", "cli", "python") else "support/ is for src/, cli/ and python/"
    for user, own_folder in API_USERS.items():
        if source.is_relative_to(user):
            return None if target.is_relative_to(own_folder) else f"{user}/ may use only the public API"
    source_layer, target_layer = layer(source), layer(target)
    if source_layer is None or target_layer is None or target_layer > source_layer:
        return f"a folder under src/ may include only those before it in: {', '.join(LAYERS)}"
    if source.is_relative_to(GPU_BACK_END / "runtime") and target.is_relative_to(GPU_BACK_END / "codegen"):
        return "codegen/ is built on runtime/"
    if gpu_provider(target) not in (None, gpu_provider(source)):
        return "what GPU providers share belongs in codegen/ or runtime/"
    return None


def findings(root: Path) -> Iterator[str]:
    sources = {path for folder in ["src", *API_USERS] for path in (root / folder).rglob("*") if path.suffix in SUFFIXES}
    for path in sorted(sources):
        source = path.relative_to(root)
        for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), start=1):
            if (include := INCLUDE.match(line)) and (reason := objection(root, source, include[1])):
                yield f"{source}:{number}: includes {include[1]}, but {reason}"


if __name__ == "__main__":
    sys.exit("\n".join(findings(Path(__file__).resolve().parents[1])) or None)
