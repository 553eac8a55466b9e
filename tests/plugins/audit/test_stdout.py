import asyncio
import json
import os

import pytest

from iceveil.testing import started
from iceveil_plugins.audit import stdout
from iceveil_plugins.audit.writer import Writer
from tests.support.audit_trail import make_record


async def test_each_record_is_one_line_by_the_time_write_returns(capfd):
    records = [make_record(1, reason="two\nlines"), make_record(2, reason="long" * 5000)]
    async with started(stdout.StdoutSink) as sink:
        for record in records:
            await sink.write(record)
            assert capfd.readouterr().out == record.to_json().decode() + "\n"


async def test_a_reader_that_stalls_refuses_records_and_later_ones_are_whole(monkeypatch):
    monkeypatch.setattr(stdout, "PATIENCE", 0.05)
    reading, writing = os.pipe()
    writer = Writer(stdout.Stream(writing))
    for record in (make_record(1, reason="x" * 2**21), make_record(2)):
        with pytest.raises(TimeoutError, match="nothing is reading"):
            await writer.write(record.to_json())
    monkeypatch.undo()
    with os.fdopen(reading, "rb") as pipe:
        lines = asyncio.create_task(asyncio.to_thread(pipe.readlines))
        await writer.write(make_record(3).to_json())
        await writer.close(lambda: os.close(writing))
        _torn, whole = await lines
    assert json.loads(whole)["query_id"] == "3"


async def test_a_reader_that_has_gone_refuses_records():
    reading, writing = os.pipe()
    os.close(reading)
    writer = Writer(stdout.Stream(writing))
    with pytest.raises(BrokenPipeError):
        await writer.write(b"{}")
    await writer.close(lambda: os.close(writing))
