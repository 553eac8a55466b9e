import uuid

from iceveil.telemetry.audit import AuditEntry


def test_a_query_id_is_a_random_uuid():
    ids = {AuditEntry().query_id for _ in range(100)}
    assert len(ids) == 100
    assert all(str(uuid.UUID(each, version=4)) == each for each in ids)
