import asyncio
from types import SimpleNamespace

import pytest

from iceveil.api import Unavailable
from iceveil.telemetry.audit import AuditEntry, AuditTrail
from iceveil.telemetry.plugin_calls import RunningPlugin


def call(method, timeout=60):
    return RunningPlugin("policy", "test", None, timeout).call(method, 2, lambda answer: answer == 4)


@pytest.mark.parametrize("waits", [0, 1, 3])
async def test_a_plugin_answers_or_fails_at_once_or_after_waiting(waits):
    async def divide(number, by):
        for _ in range(waits):
            await asyncio.sleep(0.001)
        return number / by

    assert await call(lambda number: divide(number, 0.5)) == 4
    with pytest.raises(Unavailable, match="malformed"):
        await call(lambda number: divide(number, 1))
    with pytest.raises(Unavailable, match="failed"):
        await call(lambda number: divide(number, 0))


async def test_a_plugin_that_hangs_is_cancelled_though_it_has_a_longer_timeout_of_its_own():
    ended = []

    async def hang(_):
        try:
            async with asyncio.timeout(3600):
                await asyncio.Event().wait()
        finally:
            ended.append(True)

    with pytest.raises(Unavailable, match="timed out"):
        await call(hang, timeout=0.01)
    assert ended


async def test_a_sink_that_changes_a_record_does_not_change_the_next():
    names = []

    async def write(record):
        names.append(record.policies_referenced[0].pop("policyName"))

    trail = AuditTrail([RunningPlugin("audit", "redacting", SimpleNamespace(write=write), 5)])
    shared = [{"policyName": "mask_email"}]
    for _ in range(2):
        await trail.record_result(AuditEntry(policies=shared), 200)
    assert names == ["mask_email"] * 2
