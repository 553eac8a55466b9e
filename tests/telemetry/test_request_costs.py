import uuid

from prometheus_client import REGISTRY, Histogram

from iceveil.telemetry import metrics
from iceveil.telemetry.audit import AuditEntry


def test_durations_are_counted_as_the_library_counts_them():
    ours = metrics.histogram("test_seconds", "", ["way"])
    theirs = Histogram("iceveil_test_seconds", "", ["way"], buckets=metrics._BUCKETS, registry=None)
    for seconds in (0, 0.001, 0.0011, 1, 300, 301):
        ours.labels("a").observe(seconds)
        theirs.labels("a").observe(seconds)
    REGISTRY.unregister(ours)
    counted, expected = ([s for s in each.collect()[0].samples if "created" not in s.name] for each in (ours, theirs))
    assert counted == expected


def test_a_query_id_is_a_random_uuid():
    ids = {AuditEntry().query_id for _ in range(100)}
    assert len(ids) == 100
    assert all(str(uuid.UUID(each, version=4)) == each for each in ids)
