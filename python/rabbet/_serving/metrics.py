"""Counts in Prometheus's text format. Every request passes through one process, so they cover all replicas."""

import bisect
import itertools
from collections import Counter

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
BOUNDS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics:
    def __init__(self) -> None:
        self.pending = self.replicas = self.model_calls = self.tokens = self.retries = 0
        self._requests: Counter[tuple[str, int]] = Counter()
        self._buckets: Counter[tuple[str, int]] = Counter()
        self._seconds: dict[str, float] = {}

    def record(self, route: str, status: int, seconds: float) -> None:
        self._requests[route, status] += 1
        if status == 200:
            self._buckets[route, bisect.bisect_left(BOUNDS_S, seconds)] += 1
            self._seconds[route] = self._seconds.get(route, 0) + seconds

    def text(self) -> str:
        lines = heading("requests_total", "counter", "Requests that have ended, by route and status.")
        for (route, status), count in sorted(self._requests.items()):
            lines.append(f'rabbet_requests_total{{route="{route}",status="{status}"}} {count}')
        lines += heading("request_seconds", "histogram", "From a request's headers to the end of its answer.")
        for route, seconds in sorted(self._seconds.items()):
            counts = list(itertools.accumulate(self._buckets[route, i] for i in range(len(BOUNDS_S) + 1)))
            for bound, count in zip((*BOUNDS_S, "+Inf"), counts, strict=True):
                lines.append(f'rabbet_request_seconds_bucket{{route="{route}",le="{bound}"}} {count}')
            lines.append(f'rabbet_request_seconds_sum{{route="{route}"}} {seconds}')
            lines.append(f'rabbet_request_seconds_count{{route="{route}"}} {counts[-1]}')
        for name, kind, meaning, value in (
            ("model_calls_total", "counter", "Calls of the model for infer requests.", self.model_calls),
            ("generated_tokens_total", "counter", "Tokens generated.", self.tokens),
            ("retries_total", "counter", "Requests that were sent again after a replica was lost.", self.retries),
            ("pending_requests", "gauge", "Requests that wait or run.", self.pending),
            ("replicas", "gauge", "Replicas that are running.", self.replicas),
        ):
            lines += [*heading(name, kind, meaning), f"rabbet_{name} {value}"]
        return "\n".join(lines) + "\n"


def heading(name: str, kind: str, meaning: str) -> list[str]:
    return [f"# HELP rabbet_{name} {meaning}", f"# TYPE rabbet_{name} {kind}"]
