"""The clock."""

import statistics
import time
from collections.abc import Callable, Mapping

# Shorter calls are timed in runs, so that reading the clock adds nothing to them.
SHORTEST_SAMPLE_SECONDS = 1e-4
SPINNING_SECONDS = 0.3  # a peer's idle threads have gone to sleep by then


def time_once(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def time_warm(call: Callable[[], object], seconds: float) -> list[float]:
    """Seconds per call, sampled for about `seconds` after a third as long spent warming up.

    A call that outlasts `seconds` is its own warm-up and the only sample.
    """
    warm_at = time.perf_counter() + seconds / 3
    estimate = time_once(call)
    if estimate > seconds:
        return [estimate]
    while time.perf_counter() < warm_at:
        estimate = min(estimate, time_once(call))
    repeats = max(1, int(SHORTEST_SAMPLE_SECONDS / estimate))
    samples: list[float] = []
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or not samples:
        for _ in range(repeats):
            call()
        samples.append((time.perf_counter() - start) / repeats)
    return samples


def time_in_turns(calls: Mapping[str, Callable[[], object]], rounds: int = 5) -> dict[str, float]:
    """Each call's median seconds, for calls that can share a process."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            samples[name].append(statistics.median(time_warm(call, 0.015)))
    return {name: statistics.median(each) for name, each in samples.items()}
