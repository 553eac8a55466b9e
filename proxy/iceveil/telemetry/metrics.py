"""Makes Prometheus metrics, and renders them for one process or for all workers."""

import os
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar, cast

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Histogram, generate_latest, multiprocess

WORKERS_DIRECTORY = "PROMETHEUS_MULTIPROC_DIR"

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_made: dict[str, object] = {}

M = TypeVar("M")


def _once(kind: Callable[..., M], name: str, description: str, labels: Sequence[str], **options: Any) -> M:
    # A reloaded plugin asks for its metrics again.
    if name not in _made:
        _made[name] = kind(name, description, labels, namespace="iceveil", **options)
    return cast(M, _made[name])


def counter(name: str, description: str, labels: Sequence[str] = ()) -> Counter:
    """The counter `iceveil_<name>`, made on first use."""
    return _once(Counter, name, description, labels)


def gauge(
    name: str,
    description: str,
    labels: Sequence[str] = (),
    across_workers: Literal["livemax", "livemin", "livesum", "livemostrecent"] = "livemax",
) -> Gauge:
    """The gauge `iceveil_<name>`, made on first use."""
    return _once(Gauge, name, description, labels, multiprocess_mode=across_workers)


def histogram(name: str, description: str, labels: Sequence[str] = ()) -> Histogram:
    """The histogram `iceveil_<name>`, for durations in seconds, made on first use."""
    return _once(Histogram, name, description, labels, buckets=_BUCKETS)


def scrape() -> bytes:
    """Render the metrics of all workers in Prometheus' text format."""
    if WORKERS_DIRECTORY not in os.environ:
        return generate_latest(REGISTRY)
    registry = CollectorRegistry()
    multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    return generate_latest(registry)
