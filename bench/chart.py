"""Draws docs/images/benchmark.svg from the table of GPU times in docs/performance.md."""

import re
from dataclasses import dataclass
from html import escape
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"
WIDTH, BARS_LEFT, BARS_WIDTH, TOP, ROW_HEIGHT = 800, 230, 380, 74, 24

# The card has a background of its own, since a site's theme need not be the system's.
STYLE = """
svg { --card: #fff; --line: #d9dde3; --text: #1b1f27; --muted: #626b7a; --bar: #2a6fdb }
@media (prefers-color-scheme: dark) {
  svg { --card: #171b22; --line: #323945; --text: #e4e8ee; --muted: #939dac; --bar: #5b9bff }
}
text { fill: var(--text); font: 13px system-ui, "Segoe UI", Roboto, "Liberation Sans", sans-serif }
.card { fill: var(--card); stroke: var(--line) }
.title { font-size: 16px; font-weight: 600 }
.gain { font-weight: 600 }
.muted { fill: var(--muted) }
.end { text-anchor: end }
.bar { fill: var(--bar) }
.peer { stroke: var(--text); stroke-dasharray: 3 3 }
"""


@dataclass(frozen=True)
class Row:
    model: str
    batch: str
    rabbet_ms: float
    peer_ms: float  # the faster peer's
    gain: float


def read_rows(text: str) -> list[Row]:
    """Those of the first table under the heading."""
    table = re.search(r"^## Models on the GPU$.*?^(\|.*?)\n\n", text, re.MULTILINE | re.DOTALL)
    if not table:
        raise ValueError("there is no table under 'Models on the GPU'")
    names, _, *lines = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table[1].splitlines())
    peers = names[names.index("Rabbet") + 1 : names.index("Gain")]
    rows = []
    for line in lines:
        cells = dict(zip(names, line, strict=True))
        peer_ms = min(float(cells[peer]) for peer in peers if cells[peer])
        rows.append(Row(cells["Model"], cells["Batch"], float(cells["Rabbet"]), peer_ms, float(cells["Gain"])))
    return rows


def label(x: float, y: float, style: str, text: str) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" class="{style}">{escape(text)}</text>'


def draw(rows: list[Row], device: str) -> str:
    unit = BARS_WIDTH / (1.12 * max(1, *(row.gain for row in rows)))
    bottom = TOP + ROW_HEIGHT * len(rows)
    title = f"Speed over PyTorch on an {device}, in f16"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 36}" width="{WIDTH}" role="img">',
        f"<title>{escape(title)}</title><style>{STYLE}</style>",
        f'<rect class="card" x="0.5" y="0.5" width="{WIDTH - 1}" height="{bottom + 35}" rx="8"/>',
        label(20, 32, "title", title),
        label(BARS_LEFT - 12, TOP - 10, "muted end", "Batch"),
        label(WIDTH - 110, TOP - 10, "muted end", "Rabbet, ms"),
        label(WIDTH - 20, TOP - 10, "muted end", "PyTorch, ms"),
    ]
    for index, row in enumerate(rows):
        top = TOP + ROW_HEIGHT * index
        if index == 0 or rows[index - 1].model != row.model:
            parts.append(label(20, top + 16, "model", row.model))
        parts += [
            label(BARS_LEFT - 12, top + 16, "muted end", row.batch),
            f'<rect class="bar" x="{BARS_LEFT}" y="{top + 4}" width="{unit * row.gain:.1f}" height="16" rx="2"/>',
            label(BARS_LEFT + unit * max(row.gain, 1) + 6, top + 16, "gain", f"{row.gain:.2f}\N{MULTIPLICATION SIGN}"),
            label(WIDTH - 110, top + 16, "end", f"{row.rabbet_ms:.3f}"),
            label(WIDTH - 20, top + 16, "muted end", f"{row.peer_ms:.3f}"),
        ]
    parts += [
        f'<path class="peer" d="M{BARS_LEFT + unit:.1f} {TOP - 4}V{bottom + 22}"/>',
        label(
            BARS_LEFT + unit + 6,
            bottom + 20,
            "muted",
            "PyTorch, compiled or fused by hand if that is faster",
        ),
        "</svg>\n",
    ]
    return "\n".join(parts)


def main() -> None:
    text = (DOCS / "performance.md").read_text(encoding="utf-8")
    device = re.search(r"NVIDIA \w+", text)
    if not device:
        raise ValueError("docs/performance.md names no GPU")
    (DOCS / "images").mkdir(exist_ok=True)
    (DOCS / "images" / "benchmark.svg").write_text(draw(read_rows(text), device[0]), encoding="utf-8")


if __name__ == "__main__":
    main()
