"""The Dockerfile, built by buildah and run as its own user on a read-only root. Needs root, buildah and debootstrap."""

import json
import os
import re
import shlex
import signal
import ssl
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from iceveil.cli.demo.story import seed
from tests.deploy.commands import REPOSITORY, attempt, output
from tests.deploy.debian import debian_root
from tests.interop.stack.process import answers, server
from tests.support.aws import OFFLINE_AWS
from tests.support.deployment import Deployment, eventually
from tests.support.story import MASKED, RESTRICTED, column, story_policies

_PIP_SETTINGS = ("index-url", "extra-index-url", "trusted-host", "proxy")


@dataclass(frozen=True)
class Image:
    root: Path
    config: dict

    def command(self, *arguments, mounts=None, env=None) -> list:
        """Run as a container engine does with `--read-only --tmpfs /tmp`, which buildah does not offer."""
        variables = [*self.config["Env"], *map("=".join, (OFFLINE_AWS | (env or {})).items())]
        steps = [
            ["mount", "--bind", self.root, self.root],
            ["mount", "-o", "remount,bind,ro", self.root],
            ["mount", "-t", "proc", "proc", self.root / "proc"],
            ["mount", "--rbind", "/dev", self.root / "dev"],
            ["mount", "-t", "tmpfs", "tmpfs", self.root / "tmp"],
        ]
        for inside, outside in (mounts or {}).items():
            target = self.root / Path(inside).relative_to("/")
            target.mkdir(parents=True, exist_ok=True)
            steps += [["mkdir", "-p", target], ["mount", "--bind", "-o", "ro", outside, target]]
        user = f"--userspec={self.config['User']}"
        steps.append(["exec", "chroot", user, self.root, "env", "-i", *variables, *arguments])
        return ["unshare", "--mount", "sh", "-ec", "\n".join(shlex.join(map(str, step)) for step in steps)]


def pip_volumes(folder: Path) -> list[str]:
    """Lend the build this machine's package index and certificate authorities."""
    lines = output(sys.executable, "-m", "pip", "config", "list").splitlines()
    own = {key.rpartition(".")[2]: value.strip("'") for key, _, value in (line.partition("=") for line in lines)}
    settings = {key: own[key] for key in _PIP_SETTINGS if key in own} | {"cert": "/run/pip-ca.pem"}
    (folder / "pip.conf").write_text("[global]\n" + "".join(f"{key} = {value}\n" for key, value in settings.items()))
    authorities = own.get("cert") or ssl.get_default_verify_paths().cafile
    return ["--volume", f"{folder}/pip.conf:/etc/pip.conf:ro", "--volume", f"{authorities}:/run/pip-ca.pem:ro"]


@pytest.fixture(scope="module")
def image():
    assert os.geteuid() == 0, "building the image needs root"
    # Not under pytest's own folder, which is kept: this one holds gigabytes.
    with tempfile.TemporaryDirectory(prefix="iceveil-image-") as name:
        folder = Path(name)

        def buildah(*arguments):
            storage = ["--root", folder / "storage", "--runroot", folder / "run", "--storage-driver", "vfs"]
            return output("buildah", *storage, *arguments, env=os.environ | {"BUILDAH_ISOLATION": "chroot"}).strip()

        base = buildah("from", "scratch")
        buildah("add", "--quiet", base, debian_root(), "/")
        buildah("commit", "--quiet", "--rm", base, "localhost/base")
        # The OCI format has no place for a health check.
        options = ["--format", "docker", "--pull=never", "--network", "host", *pip_volumes(folder)]
        buildah("build", *options, "--build-arg", "BASE=localhost/base", "--tag", "localhost/iceveil", REPOSITORY)
        config = json.loads(buildah("inspect", "--type", "image", "localhost/iceveil"))["Docker"]["config"]
        yield Image(Path(buildah("mount", buildah("from", "--pull=never", "localhost/iceveil"))), config)


def test_it_runs_as_an_unprivileged_user_who_can_write_only_to_tmp(image):
    assert output(*image.command("id", "-u")) == "10001\n"
    assert "Read-only file system" in attempt(*image.command("touch", "/var/lib/iceveil/file")).stderr
    assert (image.root / "var/lib/iceveil").stat().st_uid == 10001
    assert not (image.root / "src").exists()


def test_it_holds_the_pinned_versions_and_the_aws_extra_and_no_test_tool(image):
    def pins(text):
        return {re.sub("[._]", "-", name.lower()): version for name, version in re.findall(r"(\S+)==(\S+)", text)}

    installed = pins(output(*image.command("pip", "freeze")))
    assert installed.items() <= pins((REPOSITORY / "constraints.txt").read_text()).items()
    assert "botocore" in installed
    assert not {"pytest", "ray"} & installed.keys()


def test_the_demo_runs(image):
    assert MASKED in output(*image.command(*image.config["Entrypoint"], "demo"))


def test_it_serves_with_two_workers_passes_its_health_check_and_stops_on_sigterm(image, catalog, tmp_path):
    seed(catalog.sql)
    settings = {"workers": 2, "store": {"location": "/tmp/store"}, "audit": [{"plugin": "stdout"}]}
    proxy = Deployment(tmp_path / "config", catalog.uri, story_policies(), settings)
    mounts = {"/etc/iceveil/config": proxy.directory, catalog.directory: catalog.directory}
    serve = image.command(*image.config["Entrypoint"], *image.config["Cmd"], mounts=mounts)
    _, *check = image.config["Healthcheck"]["Test"]
    health_check = image.command(*check, env={"ICEVEIL_HEALTH_URL": f"{proxy.admin_url}/healthz"})

    assert "Connection refused" in attempt(*health_check).stderr
    with server(serve, log=proxy.log_path, ready=answers(f"{proxy.admin_url}/readyz")) as process:
        eventually(lambda: proxy.log().count("Serving") == 2, 120)
        output(*health_check)
        assert set(column(proxy.client("ana", RESTRICTED), "demo.user_info", "email")) == {MASKED}
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0
    assert '"user_name":"ana"' in proxy.log()
