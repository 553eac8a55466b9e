"""Spark with Iceberg: one long-lived session for each pair of versions."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.interop.stack.iceberg_rest import class_path
from tests.interop.stack.process import QUICK_JVM
from tests.interop.stack.tools import maven_jars, python_with
from tests.interop.stack.worker import Worker, worker


@dataclass(frozen=True)
class Release:
    pyspark: str
    runtime: str
    iceberg: str

    @property
    def plans_remotely(self) -> bool:
        """Scan planning arrived in Iceberg 1.11."""
        return int(self.iceberg.split(".")[1]) >= 11

    def __str__(self) -> str:
        return f"spark{self.pyspark}-iceberg{self.iceberg}"


CURRENT = Release("3.5.7", "3.5_2.12", "1.11.0")
OLD = Release("3.5.7", "3.5_2.12", "1.9.1")
NEWEST = Release("4.1.4", "4.1_2.13", "1.12.0")


@dataclass(frozen=True)
class Spark:
    release: Release
    worker: Worker

    def sql(self, statement: str) -> list[dict]:
        """Run a statement and collect its rows."""
        return self.worker.call("sql", statement)

    def attach(self, name: str, properties: Mapping[str, str]) -> None:
        """Add a REST catalog to the session."""
        prefix = f"spark.sql.catalog.{name}"
        settings = {f"{prefix}.{key}": value for key, value in {"type": "rest", **properties}.items()}
        self.worker.call("configure", {prefix: "org.apache.iceberg.spark.SparkCatalog", **settings})


@contextmanager
def spark_session(release: Release, folder: Path) -> Iterator[Spark]:
    """A local session with no catalog yet."""
    python = python_with("spark", f"pyspark=={release.pyspark}")
    jars = maven_jars(
        "spark-iceberg",
        f"org.apache.iceberg:iceberg-spark-runtime-{release.runtime}:{release.iceberg}",
        f"org.apache.iceberg:iceberg-aws-bundle:{release.iceberg}",
        transitive=False,
    )
    settings = {
        "spark.master": "local[2]",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.memory": "2g",
        "spark.driver.extraClassPath": class_path(jars),
        "spark.driver.extraJavaOptions": " ".join([*QUICK_JVM, "-XX:ReservedCodeCacheSize=256m"]),
        "spark.local.dir": str(folder / "scratch"),
        "spark.default.parallelism": "1",
        "spark.sql.shuffle.partitions": "1",
        "spark.sql.session.timeZone": "UTC",
        "spark.sql.extensions": "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions",
    }
    env = {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": str(python), "SPARK_HOME": _home(python)}
    with worker(python, "spark_session", folder, env) as session:
        session.call("start", settings)
        yield Spark(release, session)


def _home(python: Path) -> str:
    return str(next(python.parents[1].glob("lib/*/site-packages/pyspark")))
