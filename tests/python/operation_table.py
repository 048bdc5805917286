"""Run this after `./dev test` has built the tests, to rewrite the table at the end of docs/operations.md."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGE = ROOT / "docs/operations.md"
HEADING = "| Header | Operations | Dtypes | CPU | sm_90 |\n|---|---|---|---|---|\n"


def export(test: str, folder: Path) -> Path:
    """Has one of the C++ tests write its files into the folder."""
    options = ["--gtest_also_run_disabled_tests", "--gtest_brief=1", f"--gtest_filter=DISABLED_Export.{test}"]
    subprocess.run(
        [ROOT / "build/rabbet_tests", *options], env=os.environ | {"RABBET_EXPORT_DIR": str(folder)}, check=True
    )
    return folder


def public_operations() -> dict[str, list[str]]:
    """By header."""
    declaration = re.compile(r"^(?:Tensor|TopK|Svd|void|std::vector<Tensor>) (\w+)\(", re.MULTILINE)
    headers = ("elementwise.h", "reductions.h", "views.h", "creation.h", "linalg.h", "fft.h", "nn.h")
    return {header: declaration.findall((ROOT / "include/rabbet" / header).read_text()) for header in headers}


def current_page() -> str | None:
    """The page with a fresh table, or None if the build lacks a provider."""
    with tempfile.TemporaryDirectory() as folder:
        exported = export("OperationTable", Path(folder)) / "operations.tsv"
        if not exported.exists():
            return None
        cells = dict(line.split("\t", 1) for line in exported.read_text().splitlines())
    rows: dict[tuple[str, str], list[str]] = {}
    for header, names in public_operations().items():
        for name in names:
            rows.setdefault((header, cells[name].replace("\t", " | ")), []).append(f"`{name}`")
    table = "".join(f"| {header} | {', '.join(names)} | {rest} |\n" for (header, rest), names in rows.items())
    return PAGE.read_text().partition(HEADING)[0] + HEADING + table


if __name__ == "__main__":
    page = current_page()
    if page is None:
        sys.exit("the table needs a build with the CUDA back end and oneDNN")
    PAGE.write_text(page)
