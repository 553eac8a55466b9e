"""The made-up company that `iceveil demo --serve` shows in the console: its tables, people and traffic."""

import random
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from datetime import UTC, date, datetime, timedelta
from importlib.resources import files
from pathlib import Path

import pyarrow as pa
from pyiceberg.catalog import Catalog
from pyiceberg.exceptions import ForbiddenError, NoSuchTableError

from iceveil.api import AuditQuery, AuditRecord, Json
from iceveil.config.load import load_config
from iceveil.runtime.build import open_upstream
from iceveil.steward.audit import search_trail
from iceveil.telemetry.logs import timestamp

STEWARD = "stella"
ROLES = {
    STEWARD: "DATA_OWNER",
    "nightly_etl": "FULL_ROLE",
    "amara": "ANALYST",
    "jonas": "ANALYST",
    "mei": "SUPPORT",
    "priya": "HR",
}
# How often each person asks for each table, relative to the others.
_HABITS = {
    "nightly_etl": {"sales.orders": 30, "sales.customers": 12, "sales.products": 12, "support.tickets": 8},
    "amara": {"sales.orders": 16, "sales.customers": 9, "sales.products": 8, "support.tickets": 4, "hr.team_scores": 2},
    "jonas": {"sales.orders": 11, "sales.customers": 5, "hr.employees": 3, "hr.reviews": 1},
    "mei": {"support.tickets": 18, "sales.customers": 10, "sales.orders": 2},
    "priya": {"hr.employees": 6, "hr.reviews": 4, "hr.team_scores": 2},
}
_NAMES = ("ada", "bruno", "chen", "dalia", "emil", "farah", "goran", "hana", "ivo", "jude", "kira", "luis")
_REGIONS, _TEAMS = ("EMEA", "Americas", "APAC"), ("Sales", "Support", "Platform")
_SCORES = pa.table({"team": _TEAMS, "average_score": [3.9, 4.2, 4.0]})
_SETTINGS = "  - {plugin: markings, file: markings.yaml}\n\nconsole:\n  roles: [STEWARD]\n\naudit:"
_DAYS = 30


def configure(config: Path) -> None:
    """Add the company's policies, and the console, to the starter configuration."""
    for name in ("policies.yaml", "markings.yaml"):
        config.with_name(name).write_bytes((files("iceveil.cli.demo") / name).read_bytes())
    config.write_text(config.read_text("utf-8").replace("\naudit:", _SETTINGS), "utf-8")


def seed(catalog: Catalog) -> None:
    """Create and fill the company's tables."""
    for name, columns in _tables().items():
        rows = pa.table(columns)
        catalog.create_namespace_if_not_exists(name.partition(".")[0])
        catalog.create_table(name, rows.schema).append(rows)
    catalog.create_table("hr.team_scores", _SCORES.schema)


def _tables() -> dict[str, dict[str, Sequence[object]]]:
    ids = range(1, 61)
    emails = [f"{_NAMES[each % 12]}{each}@example.com" for each in ids]
    regions, teams = [_REGIONS[each % 3] for each in ids], [_TEAMS[each % 3] for each in ids]
    days = [date(2026, 1, 1) + timedelta(each * 5) for each in ids]
    subjects = ("Parcel is late", "Wrong size", "Refund, please", "Cannot sign in")
    return {
        "sales.customers": {
            "id": ids,
            "email": emails,
            "phone": [f"+1 202 555 01{each:02}" for each in ids],
            "region": regions,
            "joined": days,
        },
        "sales.orders": {
            "id": ids,
            "region": regions,
            "amount": [each * 37 % 400 + 9.5 for each in ids],
            "placed": days,
        },
        "sales.products": {"sku": ["T-100", "L-210", "B-330"], "title": ["Tent", "Lantern", "Backpack"]},
        "support.tickets": {
            "id": ids,
            "subject": [subjects[each % 4] for each in ids],
            "reply_to": emails,
            "client_ip": [f"192.0.2.{each}" for each in ids],
        },
        "hr.employees": {"id": ids, "email": emails, "team": teams, "salary": [52000 + each * 650 for each in ids]},
        "hr.reviews": {"employee_id": ids, "team": teams, "score": [each % 3 + 3 for each in ids]},
    }


def use(clients: Mapping[str, Catalog]) -> None:
    """Have each person ask the proxy once for each table of their habits."""
    clients["nightly_etl"].load_table("hr.team_scores").append(_SCORES)
    for user, tables in _HABITS.items():
        for table in tables:
            with suppress(ForbiddenError, NoSuchTableError):
                clients[user].load_table(table)


async def record_history(path: Path) -> None:
    """Add copies of those requests' records to the trail, dated over the last month."""
    config, now = load_config(path), datetime.now(UTC)
    loads = {
        (record["user_name"], each["objectName"]): record
        for record in search_trail(config, AuditQuery(since=now - timedelta(hours=1)), None, 1000).records[::-1]
        for each in record["direct_objects_accessed"]
    }
    async with open_upstream(config.settings, path) as upstream, upstream.running(config.specs("audit")) as [sink]:
        for record in _history(loads, now):
            await sink.plugin.write(record)


def _history(loads: Mapping[tuple[str, str], Json], now: datetime) -> Iterator[AuditRecord]:
    chance, names = random.Random(0), [each.name for each in fields(AuditRecord)]
    habits = {(user, table): weight for user, tables in _HABITS.items() for table, weight in tables.items()}
    at = now - timedelta(days=_DAYS)
    while at < now:
        [habit] = chance.choices(list(habits), list(habits.values()))
        real = AuditRecord(**{name: loads[habit][name] for name in names})
        yield replace(real, query_id=str(uuid.uuid4()), query_start_time=timestamp(at.timestamp()))
        per_hour = 22 if at.weekday() < 5 and 7 <= at.hour < 19 else 5
        at += timedelta(hours=chance.expovariate(per_hour))
