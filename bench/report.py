"""The results as a Markdown table."""

from collections.abc import Iterable
from dataclasses import dataclass

from case import Failure, Measurement
from floors import Floors
from subject import RabbetMeasurement

DETAILS = [
    "Best peer / Rabbet",
    "Floors: arithmetic, memory (ms)",
    "Error",
    "Cold build (s)",
    "Warm build (s)",
    "Activations (MB)",
    "Peak (MB)",
]


@dataclass(frozen=True)
class Row:
    model: str
    batch: int
    precision: str
    rabbet: RabbetMeasurement | Failure
    peers: dict[str, Measurement | Failure]
    floors: Floors | None

    def rabbet_is_right(self) -> bool:
        return isinstance(self.rabbet, Measurement) and self.rabbet.is_right(self.precision)


def table_line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def table_head(peers: list[str]) -> str:
    titles = ["Model", "Batch", *(f"{engine} (ms)" for engine in ["Rabbet", *peers]), *DETAILS]
    return table_line(titles) + "\n" + table_line(["---", *["---:"] * (len(titles) - 1)])


def time_cell(result: Measurement | Failure, precision: str) -> str:
    if isinstance(result, Failure):
        return "failed"
    return f"{result.median_ms:.3f}" + ("" if result.is_right(precision) else f" (wrong by {result.error:.1e})")


def detail_cells(row: Row) -> list[str]:
    if isinstance(row.rabbet, Failure):
        return ["-"] * len(DETAILS)
    peer_times = [peer.median_ms for peer in row.peers.values() if isinstance(peer, Measurement)]
    return [
        f"{min(peer_times) / row.rabbet.median_ms:.2f}" if peer_times else "-",
        f"{row.floors.arithmetic_ms:.3f}, {row.floors.memory_ms:.3f}" if row.floors else "-",
        f"{row.rabbet.error:.1e}",
        f"{row.rabbet.cold_build_s:.1f}",
        f"{row.rabbet.warm_build_s:.1f}",
        f"{row.rabbet.activation_bytes / 1e6:.0f}",
        f"{row.rabbet.peak_device_bytes / 1e6:.0f}",
    ]


def table_row(row: Row) -> str:
    times = [time_cell(result, row.precision) for result in [row.rabbet, *row.peers.values()]]
    return table_line([row.model, str(row.batch), *times, *detail_cells(row)])
