"""Run Apache Iceberg's REST compatibility kit against a catalog."""

import subprocess
from collections.abc import Mapping
from pathlib import Path
from xml.etree import ElementTree

from tests.interop.stack.iceberg_rest import VERSION, class_path, server_jars
from tests.interop.stack.process import QUICK_JVM, environment, tail
from tests.interop.stack.tools import maven_jars
from tests.support.aws import OFFLINE_AWS

SUITES = ("RESTCompatibilityKitCatalogTests", "RESTCompatibilityKitViewCatalogTests")


def run_kit(folder: Path, properties: Mapping[str, str]) -> dict[str, str]:
    """Each test's outcome: `passed`, `skipped`, or its failure message."""
    jars = server_jars() + maven_jars(
        "iceberg-rest-kit",
        f"org.apache.iceberg:iceberg-open-api:{VERSION}:tests",
        "org.junit.platform:junit-platform-console-standalone:1.14.4",
        "org.assertj:assertj-core:3.27.7",
        "org.awaitility:awaitility:4.3.0",
    )
    settings = {"rck.local": "false", "rck.requires-namespace-create": "true", **properties}
    command = ["java", *QUICK_JVM, f"-Djava.io.tmpdir={folder}", "-cp", class_path(jars)]
    command += [f"-D{name}={value}" for name, value in settings.items()]
    command += ["org.junit.platform.console.ConsoleLauncher", "execute", "--reports-dir=."]
    command += [f"--select-class=org.apache.iceberg.rest.{suite}" for suite in SUITES]
    folder.mkdir(parents=True)
    log, report = folder / "kit.log", folder / "TEST-junit-jupiter.xml"
    with log.open("wb") as output:
        subprocess.run(command, cwd=folder, env=environment(OFFLINE_AWS), stdout=output, stderr=output, timeout=900)
    if not report.exists():
        raise RuntimeError(f"The kit wrote no report\n{tail(log)}")
    cases = ElementTree.parse(report).iter("testcase")
    return {f"{case.get('classname').rpartition('Kit')[2]}.{case.get('name')}": _outcome(case) for case in cases}


def _outcome(case: ElementTree.Element) -> str:
    for child in case:
        if child.tag in ("failure", "error"):
            return f"{child.get('type')}: {child.get('message')}"
    return "passed" if case.find("skipped") is None else "skipped"
