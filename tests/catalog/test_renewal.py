import asyncio
import pickle
from types import SimpleNamespace

import orjson

from iceveil.api import Resource
from iceveil.catalog.reply import Reply
from iceveil.catalog.tables import DELEGATION, Tables
from iceveil.config.settings import Upstream


async def test_expired_keys_are_renewed_by_the_request_that_brought_them():
    calls = []

    async def send(signer, method, path, headers, start):
        calls.append((signer, path, headers))
        keys = {"s3.access-key-id": f"k{len(calls)}", "s3.secret-access-key": "s", "s3.session-token-expires-at-ms": 1}
        metadata = {"table-uuid": "u", "location": "s3://lake/t", "schemas": [{}]}
        return Reply(200, orjson.dumps({"metadata": metadata, "config": keys}))

    tables = Tables(SimpleNamespace(send=send, upstream=Upstream(uri="http://127.0.0.1")), None)
    warehouse, headers = SimpleNamespace(path_of=lambda _: "/t", properties={}), {DELEGATION: "vended-credentials"}
    loaded = await tables.fetch("caller", warehouse, Resource(("db", "t"), "table"), headers)
    renewed = pickle.loads(await asyncio.to_thread(pickle.dumps, tables.source(loaded).storage))
    assert renewed.settings["s3.access-key-id"] == "k2"
    assert calls == [("caller", "/t", headers)] * 2
