import os
import re
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pyarrow as pa
import pytest

from iceveil.api import Refusal, Unavailable
from iceveil.source import Storage, list_files, open_input, read_file
from iceveil.source.locations import parse_address
from iceveil.source.storage import client_settings
from tests.support.tables import LocalTable, schema_of


class Bucket(BaseHTTPRequestHandler):
    """Serves objects as S3 does, and records the key and the method of each request."""

    def do_HEAD(self):
        self.server.requests.append((self.command, re.search(r"Credential=(\w+)", self.headers["Authorization"])[1]))
        data = self.server.objects.get(unquote(self.path))
        first, last = map(int, re.findall(r"\d+", self.headers.get("Range", f"0-{len(data or b' ') - 1}")))
        body = (data or b"")[first : last + 1]
        self.send_response(403 if data is None else 206 if "Range" in self.headers else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.fixture
def bucket():
    with ThreadingHTTPServer(("127.0.0.1", 0), Bucket) as server:
        server.objects, server.requests = {}, []
        server.settings = {
            "s3.endpoint": f"http://127.0.0.1:{server.server_port}",
            "s3.access-key-id": "own",
            "s3.secret-access-key": "secret",
            "s3.region": "us-east-1",
        }
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def no_aws_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)


def test_an_object_is_read_by_its_literal_name_with_the_keys_of_its_prefix(bucket):
    bucket.objects |= {"/lake/t/a b+%2F#?.bin": b"one", "/imports/f": b"two"}
    by_prefix = {"s3://imports": bucket.settings | {"s3.access-key-id": "vended"}}
    storage = Storage(bucket.settings, ("s3://lake/t", "s3://imports"), by_prefix)
    assert open_input(storage, "s3a://lake/t/a b+%2F#?.bin").read() == b"one"
    assert open_input(storage, "s3n://imports/f").read() == b"two"
    assert [key for method, key in bucket.requests if method == "GET"] == ["own", "vended"]


def test_a_store_that_refuses_is_unavailable(bucket):
    with pytest.raises(Unavailable) as refusal:
        open_input(Storage(bucket.settings, ("s3://lake",)), "s3://lake/region=secret")
    assert "secret" not in refusal.value.message


@pytest.mark.parametrize(("rows", "most_gets"), [(1000, 1), (40_000, 3)])
def test_many_column_chunks_take_few_requests(tmp_path, bucket, rows, most_gets):
    table = LocalTable(tmp_path, schema_of(**dict.fromkeys("abcdef", "long")))
    table.append(pa.table(dict.fromkeys("abcdef", pa.array(range(rows)))), row_group_size=rows // 10, name="f.parquet")
    bucket.objects["/lake/f"] = (tmp_path / "data/f.parquet").read_bytes()
    file = replace(list_files(table.source, None, table.schema)[0], path="s3://lake/f")
    data = pa.concat_tables(read_file(Storage(bucket.settings, ("s3://lake",)), file, table.schema))
    assert data["f"].to_pylist() == list(range(rows))
    assert bucket.requests.count(("GET", "own")) <= most_gets


def test_s3_needs_no_look_up_for_its_region(no_aws_environment, monkeypatch):
    address = parse_address("s3://lake/f")
    assert client_settings(address, {})["s3.region"] == "us-east-1"
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    assert client_settings(address, {})["s3.region"] == "eu-west-1"
    assert client_settings(address, {"client.region": "eu-north-1"})["s3.region"] == "eu-north-1"


def test_an_endpoint_without_keys_uses_the_machines_role_only_if_asked(no_aws_environment):
    address, settings = parse_address("s3://lake/f"), {"s3.endpoint": "http://127.0.0.1:9000"}
    with pytest.raises(Unavailable, match="no keys"):
        client_settings(address, settings)
    assert client_settings(address, settings | {"s3.anonymous": "false"}).items() >= settings.items()


@pytest.mark.parametrize("key", ["adls.sas-token", "adls.sas-token.acct", "adls.sas-token.acct.dfs.core.windows.net"])
def test_azure_takes_its_account_from_the_path_and_that_accounts_token(key):
    settings = {key: "sig=1", "adls.sas-token.other": "sig=2", "adls.account-key": "k"}
    complete = client_settings(parse_address("abfss://box@acct.dfs.core.windows.net/f"), settings)
    assert (complete["adls.account-name"], complete["adls.sas-token"]) == ("acct", "?sig=1")
    assert "adls.account-key" not in complete


def test_other_kinds_of_storage_are_refused():
    with pytest.raises(Refusal, match="not on S3, Azure, GCS or local disk"):
        open_input(Storage({}, ("ftp://127.0.0.1/t",)), "ftp://127.0.0.1/t/f")
