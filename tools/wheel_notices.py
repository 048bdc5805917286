"""Prints the licences of the code that the wheel holds. It runs in the environment that `./dev wheel` makes."""

import json
import sys
from importlib.metadata import distribution
from pathlib import Path

PREFIX = Path(sys.prefix)
LIBRARIES = ("cli11", "eigen", "fmt", "libhwy", "libjpeg-turbo", "libpng", "nlohmann_json", "xxhash")


def notice(title: str, *texts: str) -> None:
    print("=" * 80, title, "=" * 80, *texts, sep="\n")


def conda_package(name: str) -> tuple[str, Path]:
    """Its version, and the folder of its licences."""
    (path,) = PREFIX.glob(f"conda-meta/{name}-[0-9]*.json")
    record = json.loads(path.read_text())
    return record["version"], Path(record["extracted_package_dir"]) / "info/licenses"


def opening_comment(header: str) -> str:
    return (PREFIX / "include" / header).read_text().partition("*/")[0]


def main() -> None:
    print("This software is based in part on the work of the Independent JPEG Group.")
    print("The libraries below are unchanged. conda-forge's recipes name the sources of those that it built.\n")
    for name in LIBRARIES:
        version, folder = conda_package(name)
        notice(f"{name} {version}, from conda-forge", *(file.read_text() for file in sorted(folder.iterdir())))
    # These packages come without a licence file, or with a part of it.
    notice("utfcpp, from conda-forge", opening_comment("utf8.h"))
    notice(
        f"GCC's libgomp {conda_package('libgomp')[0]} and libstdc++ {conda_package('gxx_impl_linux-64')[0]},"
        " from conda-forge",
        (PREFIX / "share/licenses/gcc/RUNTIME.LIBRARY.EXCEPTION").read_text(),
        (conda_package("binutils_impl_linux-64")[1] / "COPYING3").read_text(),
    )
    notice("protozero", Path("/usr/share/doc/libprotozero-dev/copyright").read_text())
    notice("oneDNN", *((PREFIX / "share/doc/onednn" / n).read_text() for n in ("LICENSE", "THIRD-PARTY-PROGRAMS")))
    notice("nanobind", *(file.read_text() for file in distribution("nanobind").files or () if file.name == "LICENSE"))


if __name__ == "__main__":
    main()
