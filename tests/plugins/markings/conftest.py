"""The plugin between a caller and an in-memory catalog, for commits that no real client would send."""

import time

import pytest

from iceveil.api import Action, Change, Privilege
from iceveil.testing import MemoryContext, make_principal, make_request, make_resource, make_table, started
from iceveil_plugins.markings import MarkingsPolicy

FILE = """
markings:
  PII: {roles: [CLEARED], approvers: [OFFICER], tables: [raw.customers, "hr.*"]}
  FIN: {roles: [FINANCE]}
lineage:
  stage.customers: [raw.customers]
  marts.orders: [stage.customers, raw.orders]
  loop.a: [loop.b]
  loop.b: [loop.a, loop.b, raw.customers]
"""
TABLES = "raw.customers raw.orders stage.customers marts.orders loop.a loop.b work.t work.u"


class Lake:
    carla = make_principal("carla", "CLEARED", "FINANCE")
    olga = make_principal("olga", "OFFICER")
    uma = make_principal("uma")

    def __init__(self, plugin, context):
        self.plugin, self.context = plugin, context

    def table(self, name):
        return self.context.tables.get(make_resource(name))

    async def create(self, name):
        await self.context.create_table(make_resource(name), {"schema": make_table({"id": "long"}).schema})

    def snapshot(self, number, parent=None, summary=None, **fields):
        described = {
            "snapshot-id": number,
            "parent-snapshot-id": parent,
            "sequence-number": number,
            "timestamp-ms": int(time.time() * 1000),
            "manifest-list": f"s3://lake/{number}.avro",
            "summary": {"operation": "append", **(summary or {})},
        }
        return {"action": "add-snapshot", "snapshot": described | fields}

    def change(self, kind, name, body, who=carla, **fields):
        resource = make_resource(name)
        return Change(kind=kind, principal=who, resource=resource, body=body, table=self.table(name), **fields)

    async def review(self, name, *updates, who=carla, requirements=(), **fields):
        body = {"requirements": list(requirements), "updates": list(updates)}
        return await self.plugin.review(self.change("commit", name, body, who, **fields)) or body

    async def land(self, name, body):
        await self.context.commit_table(make_resource(name), body["requirements"], body["updates"])

    async def commit(self, name, *updates, **fields):
        await self.land(name, await self.review(name, *updates, **fields))

    async def bypass(self, name, *updates):
        await self.land(name, {"requirements": [], "updates": updates})

    def stamps(self, name):
        return [snapshot["summary"].get("iceveil.markings") for snapshot in self.table(name).metadata["snapshots"]]

    async def denials(self, name, who=uma):
        decision = await self.plugin.decide(make_request(who, name, table=self.table(name)))
        return tuple(denial for denial in decision.denials if denial.applies)

    async def barred_by(self, name, who=uma):
        return [denial.name for denial in await self.denials(name, who)]

    async def action(self, verb, name, who, privileges=(Privilege.READ, Privilege.WRITE), restricted=False, **body):
        return Action(
            name=verb,
            principal=who,
            body={"marking": "PII", "reason": "aggregated", **body},
            resource=make_resource(name),
            table=self.table(name),
            privileges=frozenset(privileges),
            denials=await self.denials(name, who),
            restricted=restricted,
        )

    async def act(self, *arguments, **fields):
        return await self.plugin.act(await self.action(*arguments, **fields))

    async def stop(self, name):
        await self.act("stop-propagating", name, self.carla)
        await self.act("approve", name, self.olga, privileges=())


@pytest.fixture
async def lake(tmp_path):
    (tmp_path / "markings.yaml").write_text(FILE)
    context = MemoryContext()
    async with started(MarkingsPolicy, {"file": "markings.yaml"}, directory=tmp_path, context=context) as plugin:
        lake = Lake(plugin, context)
        for name in TABLES.split():
            await lake.create(name)
        yield lake


@pytest.fixture
async def marked(lake):
    """work.t has one snapshot, which carries PII."""
    await lake.commit("work.t", lake.snapshot(1, summary={"iceveil.markings": "PII"}))
    return lake
