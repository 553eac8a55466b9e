"""What the measurements share: the workload on local disk, a catalog that costs nothing, and a proxy."""

import json
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tests.benchmarks.workload import ROW_FILTER, SCHEMA, add_files, local_path
from tests.interop.stack.process import answers, free_ports, server
from tests.interop.stack.tools import conda_program
from tests.support.deployment import Deployment, Http, sign_jwt, table_path
from tests.support.tables import LocalTable, NewFile

EXEMPT, MASKS, FILTER = "EXEMPT", "MASKS", "FILTER"
FILES = 10

_EVERY_TABLE = {"table": "bench.*"}
POLICIES = {
    "grants": [{"roles": ["*"], "tables": ["bench.*"], "privileges": ["write"]}],
    "masks": {
        # The constant comes from a tag, so a new tag is a new copy and a cold read.
        "constant": {
            "expression": "user_tag('dept_code')",
            "except_roles": [EXEMPT],
            "attach": [_EVERY_TABLE | {"column": "email"}],
        },
        "last_four": {
            "expression": "right(val, 4)",
            "except_roles": [EXEMPT],
            "attach": [_EVERY_TABLE | {"column": "card"}],
        },
    },
    "row_filters": {"regions": {"expression": ROW_FILTER, "except_roles": [EXEMPT, MASKS], "attach": [_EVERY_TABLE]}},
}
_SETTINGS = {"store": {"max_size": "100GiB", "max_copy_size": "100GiB"}}
_NGINX = """
user root root;  # Ignored unless it runs as root, and then the default group may not exist.
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{}}
http {{
  access_log off; keepalive_requests 10000000; default_type application/json;
  client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t; uwsgi_temp_path t; scgi_temp_path t;
  {upstream}
  server {{ listen 127.0.0.1:{port}; location / {{ {location} }} }}
}}
"""


@contextmanager
def nginx(folder: Path, location: str, upstream: str = "") -> Iterator[str]:
    [port] = free_ports(1)
    folder.mkdir(parents=True)
    (folder / "nginx.conf").write_text(_NGINX.format(port=port, location=location, upstream=upstream))
    url = f"http://127.0.0.1:{port}"
    command = [conda_program("nginx"), "-p", folder, "-e", "stderr", "-c", folder / "nginx.conf"]
    with server(command, log=folder / "nginx.log", ready=answers(f"{url}/v1/config")):
        yield url


@dataclass
class Rig:
    folder: Path
    rows: int
    runs: int
    catalog_url: str = ""

    @contextmanager
    def serving(self) -> Iterator[None]:
        """The catalog is nginx serving files, so that no ratio is flattered by a slow one."""
        self._put("config", {"defaults": {}, "overrides": {}})
        with nginx(self.folder / "nginx", f"root {self.folder}/catalog;") as self.catalog_url:
            yield

    def new_folder(self) -> Path:
        return self.folder / uuid.uuid4().hex

    def new_table(self) -> LocalTable:
        return LocalTable(self.new_folder(), SCHEMA)

    def publish(self, name: str, table: LocalTable) -> None:
        loaded = table.table
        self._put(table_path(name), {"metadata-location": loaded.metadata_location, "metadata": loaded.metadata})

    @cached_property
    def files(self) -> list[NewFile]:
        """Those of `bench.customers`."""
        table = self.new_table()
        files = add_files(table, 0, self.rows, FILES)
        self.publish("bench.customers", table)
        return files

    @property
    def paths(self) -> list[Path]:
        return [local_path(file) for file in self.files]

    def proxy(self, catalog_url: str | None = None, policies: dict | None = None, **upstream) -> Deployment:
        settings = _SETTINGS | {"upstream": upstream}
        return Deployment(self.new_folder(), catalog_url or self.catalog_url, policies or POLICIES, settings)

    def _put(self, path: str, body: dict) -> None:
        file = self.folder / "catalog" / "v1" / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(body))


def stranger(proxy: Deployment, role: str) -> Http:
    """A caller for whom nothing has been built. `constant` is what their emails are masked to."""
    constant = uuid.uuid4().hex[:8]
    http = Http(proxy, sign_jwt("reader", role, dept_code=constant))
    http.constant = constant
    return http


def free_disk(proxy: Deployment) -> None:
    shutil.rmtree(proxy.directory / "store" / "copies", ignore_errors=True)


def whole_plan(http: Http, table: str, **request) -> list[dict]:
    """The data files of a plan, from all its pages."""
    plan = http.plan(table, **request)
    more = [http.post(table_path(table, "tasks"), {"plan-task": task}).json() for task in plan.get("plan-tasks", ())]
    return [task["data-file"] for page in (plan, *more) for task in page["file-scan-tasks"]]


def count(files: list[dict]) -> int:
    return sum(file["record-count"] for file in files)
