"""nginx as a round-robin load balancer. Each response names its replica in X-Replica."""

import getpass
import grp
import os
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from subprocess import Popen

import requests

from tests.interop.stack.process import answers, server
from tests.interop.stack.tools import conda_prefix
from tests.support.deployment import eventually

_CONFIG = """
daemon off;
user {user};
pid nginx.pid;
events {{}}
http {{
    access_log access.log;
    {temporary_paths}
    upstream iceveil {{ {servers} keepalive 16; }}
    server {{
        listen 127.0.0.1:{port};
        client_max_body_size 16m;
        large_client_header_buffers 4 32k;
        location = /members {{ return 200 "{servers}"; }}
        location / {{
            proxy_pass http://iceveil;
            proxy_http_version 1.1;
            proxy_set_header Connection "";
            proxy_set_header Host $http_host;
            proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;
            proxy_request_buffering off;
            proxy_buffering off;
            proxy_read_timeout 30m;
            proxy_next_upstream {retry_on};
            add_header X-Replica $upstream_addr always;
        }}
    }}
}}
"""


@dataclass
class Balancer:
    folder: Path
    port: int
    retry_on: str
    """nginx's proxy_next_upstream. With `off`, no retry hides a replica's failure."""
    process: Popen | None = None

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def write_config(self, ports: Sequence[int]) -> str:
        servers = " ".join(f"server 127.0.0.1:{port};" for port in ports)
        paths = " ".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        user = f"{getpass.getuser()} {grp.getgrgid(os.getgid()).gr_name}"
        text = _CONFIG.format(user=user, servers=servers, temporary_paths=paths, port=self.port, retry_on=self.retry_on)
        (self.folder / "nginx.conf").write_text(text)
        return servers

    def send_to(self, ports: Sequence[int]) -> None:
        """Change the replicas, and let the requests under way finish."""
        servers = self.write_config(ports)
        self.process.send_signal(signal.SIGHUP)
        eventually(lambda: requests.get(f"{self.url}/members", timeout=30).text == servers)

    @contextmanager
    def running(self, ports: Sequence[int]) -> Iterator["Balancer"]:
        self.folder.mkdir(exist_ok=True)
        self.write_config(ports)
        command = [conda_prefix("nginx") / "sbin/nginx", "-p", self.folder, "-c", "nginx.conf", "-e", "stderr"]
        with server(command, log=self.folder / "nginx.log", ready=answers(f"{self.url}/members")) as self.process:
            yield self
