"""The services that the core gives a plugin, and a plugin's `iceveil` subcommand."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import click

from iceveil.api.options import Options
from iceveil.api.policy import Dialect, Json, Resource, Table

if TYPE_CHECKING:  # Slow to import, and every command imports this module.
    from aiohttp import ClientSession
    from prometheus_client import Counter, Gauge


class Context(Protocol):
    """The core's services, given to a plugin's `start`. A failed catalog call raises `Refusal`."""

    @property
    def http(self) -> "ClientSession":
        """The shared, pooled HTTP session. It trusts `upstream.ca_file` too, and keeps no cookies."""

    @property
    def catalog_uri(self) -> str:
        """The upstream catalog's URI."""

    @property
    def decision_ttl(self) -> float:
        """For how many seconds a remote answer may be reused."""

    def check_expression(self, sql: str, dialect: Dialect = "iceveil") -> None:
        """Raise `ExpressionError` unless the core can run this SQL."""

    def seal(self, value: bytes) -> str:
        """Encrypt and sign, so that only this plugin, in any replica, can open the result."""

    def unseal(self, sealed: str) -> bytes | None:
        """Decrypt and verify what `seal` returned."""

    def counter(self, name: str, description: str, labels: Sequence[str] = ()) -> "Counter":
        """Return the counter `iceveil_<name>`, made on first use. No label may hold what a caller can make up."""

    def gauge(self, name: str, description: str, labels: Sequence[str] = ()) -> "Gauge":
        """Return a gauge, named as a counter is. With several workers, a scrape shows the highest live value."""

    async def load_table(self, resource: Resource) -> Table | None:
        """Load a table as the proxy, bypassing every policy. Returns None if there is no such table."""

    async def create_table(self, resource: Resource, request: Json) -> Table:
        """Create as the proxy, and the namespace too. `request` is Iceberg's CreateTableRequest without `name`."""

    async def commit_table(self, resource: Resource, requirements: Sequence[Json], updates: Sequence[Json]) -> Table:
        """Commit as the proxy, once and unreviewed. Raises `Conflict` if a requirement fails."""

    async def storage_settings(self, resource: Resource) -> Mapping[str, str]:
        """Return the PyIceberg FileIO settings with which the proxy reaches this table's files."""


O = TypeVar("O", bound=Options)  # noqa: E741


config_option = click.option(
    "--config",
    type=click.Path(path_type=Path),
    envvar="ICEVEIL_CONFIG",
    default="iceveil.yaml",
    help="The configuration file. Default: $ICEVEIL_CONFIG, then ./iceveil.yaml.",
)


class Deployment(Protocol):
    """The configured deployment, as a plugin's command sees it."""

    @property
    def public_url(self) -> str: ...

    def options(self, model: type[O]) -> dict[str, O]:
        """Return the options of each configured plugin that has this options model, by the entry's name."""

    def listings_of(self, user: str, entry: str) -> list[str]:
        """List the listings whose consumers include this user of an `identity` entry. Give the user without prefix."""

    def check_expression(self, sql: str, dialect: Dialect = "iceveil") -> None:
        """Raise `ExpressionError` unless the core can run this SQL. It does not read the configuration."""

    def tables(self) -> AsyncIterator[tuple[Resource, Table]]:
        """Load every table of every warehouse as the proxy. Raises `Refusal` rather than leave one out."""


def pass_deployment(command: Callable[..., None]) -> Callable[..., None]:
    """Give a click command the option `--config`, and a `Deployment` as its first argument.

    The file is read when the `Deployment` is first used. `iceveil` prints a `ConfigError` and exits with 2.
    """

    @config_option
    @wraps(command)
    def with_deployment(config: Path, **arguments: Any) -> None:
        open_deployment: Callable[[Path], Deployment] = click.get_current_context().obj
        command(open_deployment(config), **arguments)

    return with_deployment
