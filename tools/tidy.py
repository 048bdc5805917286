"""Runs clang-tidy on those of the given files that a build compiles, and through them on their headers.

usage: tidy.py CLANG_TIDY BUILD_FOLDER FILE...

Most of clang-tidy's time goes into the standard headers, so a folder's files are first read as one. If that fails, on a
finding or on two local names that clash, they are read one by one, and only this second reading is reported.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

CONFIGURATION = Path(__file__).resolve().parents[1] / ".clang-tidy"
FILES_PER_BATCH = 10
# A directive makes readability-duplicate-include forget the includes before it.
SEPARATOR = "\n#undef RABBET_NEXT_FILE\n"


@dataclass(frozen=True)
class Compilation:
    """How a folder's files are compiled."""

    directory: str
    arguments: tuple[str, ...]


def sources_in(file: Path) -> list[Path]:
    """With RABBET_UNITY, what is compiled is a list of includes."""
    if file.parent.name != "Unity":
        return [file]
    return [Path(name).resolve() for name in re.findall(r'#include "(.+)"', file.read_text(encoding="utf-8"))]


def compilations(build: Path) -> dict[Path, Compilation]:
    # omp.h comes from GCC, which spares installing LLVM's OpenMP.
    gcc_headers = subprocess.check_output(["g++", "-print-file-name=include"], text=True).strip()
    result = {}
    for entry in json.loads((build / "compile_commands.json").read_text(encoding="utf-8")):
        command = shlex.split(entry["command"])
        flags = (*command[1 : command.index("-o")], f"-idirafter{gcc_headers}", "-Wno-unknown-warning-option")
        for file in sources_in(Path(entry["file"]).resolve()):
            result[file] = Compilation(entry["directory"], (*flags, f"-iquote{file.parent}"))
    return result


def batches(files: dict[Path, Compilation]) -> list[list[Path]]:
    alike: defaultdict[Compilation | Path, list[Path]] = defaultdict(list)
    for file, compilation in files.items():
        sets_macros = re.search(r"^#define", file.read_text(encoding="utf-8"), re.MULTILINE)
        alike[file if sets_macros else compilation].append(file)
    return [group[i : i + FILES_PER_BATCH] for group in alike.values() for i in range(0, len(group), FILES_PER_BATCH)]


def complaints(program: str, file: Path, compilation: Compilation) -> str:
    command = [program, "--quiet", f"--config-file={CONFIGURATION}", str(file), "--", *compilation.arguments]
    run = subprocess.run(command, cwd=compilation.directory, capture_output=True, text=True, check=False)
    return f"{run.stdout}{run.stderr}{file}: clang-tidy failed\n" if run.returncode else ""


def batch_complaints(program: str, batch: list[Path], compilation: Compilation) -> str:
    if len(batch) > 1:
        with tempfile.TemporaryDirectory() as folder:
            joined = Path(folder, "joined.cpp")
            joined.write_text(SEPARATOR.join(file.read_text(encoding="utf-8") for file in batch), encoding="utf-8")
            if not complaints(program, joined, compilation):
                return ""
    return "".join(complaints(program, file, compilation) for file in batch)


def main(program: str, build: str, *names: str) -> str | None:
    known = compilations(Path(build))
    files = {}
    for file in (Path(name).resolve() for name in names):
        if file in known:
            files[file] = known[file]
        elif file.suffix == ".cpp":
            print(f"clang-tidy skips {file}, which this build leaves out", file=sys.stderr)
    jobs = int(os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or len(os.sched_getaffinity(0)))
    with ThreadPoolExecutor(jobs) as pool:
        return (
            "".join(pool.map(lambda batch: batch_complaints(program, batch, files[batch[0]]), batches(files))) or None
        )


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
