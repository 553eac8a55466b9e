"""Renders the Kubernetes manifests, and lays out a pod's volumes as the kubelet does."""

import uuid
from dataclasses import dataclass
from pathlib import Path

import yaml

from tests.deploy.commands import REPOSITORY, output
from tests.interop.stack.tools import conda_program

NAMESPACE = "lake"
CHART = REPOSITORY / "config/helm/iceveil"
EXAMPLE_VALUES = REPOSITORY / "config/helm/example-values.yaml"


@dataclass(frozen=True)
class Manifests:
    text: str

    def all(self, kind: str) -> list[dict]:
        return [each for each in yaml.safe_load_all(self.text) if each and each["kind"] == kind]

    def named(self, kind: str, name: str) -> dict:
        [found] = [each for each in self.all(kind) if each["metadata"]["name"] == name]
        return found

    @property
    def pod(self) -> dict:
        [deployment] = self.all("Deployment")
        return deployment["spec"]["template"]

    @property
    def container(self) -> dict:
        [container] = [each for each in self.pod["spec"]["containers"] if each["name"] == "iceveil"]
        return container

    def port(self, name: str) -> int:
        """The number of one of iceveil's ports."""
        return {port["name"]: port["containerPort"] for port in self.container["ports"]}[name]

    def volume_at(self, path: str) -> dict:
        [name] = [mount["name"] for mount in self.container["volumeMounts"] if mount["mountPath"] == path]
        return {volume["name"]: volume for volume in self.pod["spec"]["volumes"]}[name]

    def files_at(self, path: str) -> dict[str, str]:
        """The files of the ConfigMap that is mounted there."""
        return self.named("ConfigMap", self.volume_at(path)["configMap"]["name"])["data"]

    def lay_out(self, root: Path, secrets: dict[str, dict[str, str]]) -> Path:
        """Write iceveil's volumes under `root`, point the files' paths there, and return that of iceveil.yaml."""
        assert not any("subPath" in mount for mount in self.container["volumeMounts"])
        paths = [mount["mountPath"] for mount in self.container["volumeMounts"]]
        for path in paths:
            volume = self.volume_at(path)
            files = secrets[volume["secret"]["secretName"]] if "secret" in volume else {}
            for name, text in self.files_at(path).items() if "configMap" in volume else ():
                for each in set(paths) - {"/tmp"}:
                    text = text.replace(f"{each}/", f"{root}{each}/")
                files[name] = text
            project(Path(f"{root}{path}"), files)
        return root / "etc/iceveil/config/iceveil.yaml"


def project(folder: Path, files: dict[str, str]) -> None:
    """Each file is a link through `..data`, and an update swaps that one link."""
    version = folder / f"..{uuid.uuid4().hex}"
    version.mkdir(parents=True)
    for name, text in files.items():
        (version / name).write_text(text)
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")
    (folder / "..data_tmp").symlink_to(version.name)
    (folder / "..data_tmp").replace(folder / "..data")


def kustomized(folder: Path = REPOSITORY / "config/kustomize/example") -> Manifests:
    return Manifests(output(conda_program("kustomize"), "build", folder))


def helm(action: str, *arguments) -> list:
    """The command that runs `action` on the chart, with the example values and then those on stdin."""
    program = conda_program("helm", "kubernetes-helm")
    return [program, action, *arguments, CHART, "--namespace", NAMESPACE, "-f", EXAMPLE_VALUES, "-f", "-"]


def charted(**values) -> Manifests:
    return Manifests(output(*helm("template", "iceveil"), input=yaml.safe_dump(values)))
