"""What an exempt caller pays."""

import re
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import quantiles

from tests.benchmarks.figures import Figure, medians
from tests.benchmarks.reads import latencies
from tests.benchmarks.rig import EXEMPT, FILTER, Rig, free_disk, nginx, stranger, whole_plan
from tests.interop.stack.process import answers, free_ports, server
from tests.interop.stack.tools import conda_program
from tests.support.deployment import Deployment, sign_jwt, table_path

_PATH = table_path("bench.customers")
_TOKEN = sign_jwt("reader", EXEMPT, lifetime=86400)


def requests_per_second(url: str) -> float:
    command = [
        conda_program("wrk"),
        "-t1",
        "-c32",
        "-d3s",
        "-H",
        f"Authorization: Bearer {_TOKEN}",
        f"{url}/v1/{_PATH}",
    ]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert not re.search("Non-2xx|Socket errors", report), report
    return float(re.search(r"Requests/sec:\s+([\d.]+)", report)[1])


def exempt_loads(rig: Rig) -> Iterator[Figure]:
    assert rig.files
    [port] = free_ports(1)
    bare = f"http://127.0.0.1:{port}"
    command = [sys.executable, Path(__file__).with_name("bare_relay.py"), port, rig.catalog_url]
    pool = f"upstream catalog {{ server {rig.catalog_url.removeprefix('http://')}; keepalive 32; }}"
    passing = "proxy_pass http://catalog; proxy_http_version 1.1; proxy_set_header Connection '';"
    with (
        server(command, log=rig.new_folder() / "relay.log", ready=answers(f"{bare}/v1/config")),
        nginx(rig.new_folder(), passing, pool) as fastest,
        rig.proxy() as proxy,
    ):
        urls = {"iceveil": proxy.url, "bare": bare, "nginx": fastest}
        rates = medians(rig.runs, lambda: {name: requests_per_second(url) for name, url in urls.items()})
    yield Figure("Exempt loadTable / a bare aiohttp relay", rates["iceveil"], rates["bare"], "req/s", "≥ 0.6")
    yield Figure("Exempt loadTable / nginx", rates["iceveil"], rates["nginx"], "req/s")


def loads_during_a_build(rig: Rig) -> Iterator[Figure]:
    def p99(proxy: Deployment, until) -> float:
        return quantiles(latencies(proxy.url, "GET", _PATH, _TOKEN, until), n=100)[-1] * 1000

    def one_round(proxy: Deployment) -> dict[str, float]:
        idle = p99(proxy, lambda done: done == 2000)
        with ThreadPoolExecutor() as pool:
            build = pool.submit(whole_plan, stranger(proxy, FILTER), "bench.customers")
            busy = p99(proxy, lambda done: done > 1 and build.done())
        assert len(build.result()) == len(rig.files)
        free_disk(proxy)
        return {"idle": idle, "busy": busy}

    assert rig.files
    with rig.proxy() as proxy:
        took = medians(rig.runs, lambda: one_round(proxy))
    yield Figure("loadTable p99 during a cold build / idle", took["busy"], took["idle"], "ms", "≤ 5")
