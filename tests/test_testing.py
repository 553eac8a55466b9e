import pytest

from iceveil.api import ConfigError, Conflict, Options, RelativePath
from iceveil.testing import MemoryContext, make_resource, make_table, started

ORDERS = make_resource("sales.orders")


class Recorder:
    class options_model(Options):
        file: RelativePath

    def __init__(self, options):
        self.events = [options.file]

    async def start(self, context):
        context.counter("starts", "Starts.").inc()
        self.events.append("start")

    async def close(self):
        self.events.append("close")


async def test_a_plugin_is_made_started_and_closed(tmp_path):
    context = MemoryContext()
    for _ in range(2):
        async with started(Recorder, {"file": "a.yaml"}, directory=tmp_path, context=context) as plugin:
            assert plugin.events == [tmp_path / "a.yaml", "start"]
        assert plugin.events[-1] == "close"
    assert context.sample("iceveil_starts_total") == 2


async def test_an_unknown_option_is_a_configuration_error():
    with pytest.raises(ConfigError, match="did you mean file"):
        async with started(Recorder, {"fiel": "a.yaml"}):
            pass


async def test_a_commit_lands_only_if_its_requirements_hold():
    context = MemoryContext()
    table = await context.create_table(ORDERS, {"schema": make_table({"id": "long"}).schema})
    update = [{"action": "set-properties", "updates": {"a": "b"}}]
    with pytest.raises(Conflict):
        await context.commit_table(ORDERS, [{"type": "assert-current-schema-id", "current-schema-id": 7}], update)
    assert await context.load_table(ORDERS) == table
    await context.commit_table(ORDERS, [{"type": "assert-table-uuid", "uuid": table.uuid}], update)
    assert (await context.load_table(ORDERS)).metadata["properties"] == {"a": "b"}


def test_only_the_same_secret_opens_a_sealed_value():
    sealed = MemoryContext(secret="a").seal(b"value")
    assert MemoryContext(secret="a").unseal(sealed) == b"value"
    assert MemoryContext(secret="b").unseal(sealed) is None
