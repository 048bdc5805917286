"""Run this after `./dev test` has built the tests, to write docs/operators.md from the importer's table."""

import tempfile
from pathlib import Path

from operation_table import ROOT, export

PAGE = ROOT / "docs/operators.md"
OLDEST_OPSET = 7
INTRODUCTION = """# ONNX operators

`python3 tests/python/operator_page.py` writes this page from the importer's table. A number is the first opset in which
an operator is taken, where that is above 7. [File formats](formats.md#operators) lists what is refused, and the limits.
"""


def current_page() -> str:
    with tempfile.TemporaryDirectory() as folder:
        rows = (export("OperatorTable", Path(folder)) / "operators.tsv").read_text().splitlines()
    domains: dict[str, dict[str, dict[str, int]]] = {}
    for family, full_name, since in (row.split("\t") for row in rows):
        domain, _, name = full_name.rpartition(".")
        firsts = domains.setdefault(domain or "ai.onnx", {}).setdefault(family, {})
        firsts[name] = min(int(since), firsts.get(name, int(since)))
    page = INTRODUCTION
    for domain, families in domains.items():
        page += f"\n## `{domain}`\n\n| Family | Operators |\n|---|---|\n"
        for family, firsts in families.items():
            names = (f"`{name}`" + f" {since}" * (since > OLDEST_OPSET) for name, since in sorted(firsts.items()))
            page += f"| {family} | {', '.join(names)} |\n"
    return page


if __name__ == "__main__":
    PAGE.write_text(current_page())
