"""What `quantize` did, and what it cost."""

from collections import Counter
from dataclasses import dataclass

MOST_LINES = 5


@dataclass(frozen=True)
class QuantizationReport:
    """Errors are relative L2 distances from the float model's outputs, on the data given."""

    out: str
    to: str
    float_bytes: int
    quantized_bytes: int
    quantized: list[str]  # the names of layers
    kept: list[str]  # in floats, by `keep` or for `max_error`
    skipped: dict[str, str]  # the other nodes with weights, each with the cause
    error: float | None  # of the worst output; None if it was not measured
    output_errors: dict[str, float]
    layer_errors: dict[str, float]  # with only that layer quantised, the worst first

    def __str__(self) -> str:
        total = len(self.quantized) + len(self.kept) + len(self.skipped)
        sizes = f"{self.quantized_bytes / 1e6:.1f} MB, {self.quantized_bytes / self.float_bytes:.0%} of the original"
        lines = [f"{self.out}: {len(self.quantized)} of {total} layers in {self.to}; {sizes}"]
        if self.kept:
            more = f" and {len(self.kept) - MOST_LINES} more" if len(self.kept) > MOST_LINES else ""
            lines.append(f"kept in floats: {', '.join(self.kept[:MOST_LINES])}{more}")
        lines += [f"{count} left in floats: {cause}" for cause, count in Counter(self.skipped.values()).items()]
        if self.error is not None:
            worst = max(self.output_errors, key=self.output_errors.__getitem__)
            lines.append(f"error against the float model: {self.error:.3g} (relative L2, output '{worst}')")
            lines.append("the layers that cause most, each quantised alone:")
            for name, error in list(self.layer_errors.items())[:MOST_LINES]:
                lines.append(f"  {error:<9.3g} {name}{' (kept in floats)' if name in self.kept else ''}")
        return "\n".join(lines)
