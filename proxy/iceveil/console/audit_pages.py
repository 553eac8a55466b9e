"""The pages that search, export and open audit records."""

import asyncio
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from aiohttp import web

from iceveil.api import CONSOLE_SOURCE, AuditPage, AuditQuery, BadRequest, Pattern, parse_period, parse_time
from iceveil.catalog.errors import NotFound
from iceveil.console.rendering import OUTCOMES, redirect, respond
from iceveil.console.visit import PAGE_SIZE, Page, Visit
from iceveil.steward.audit import can_read_back, column_readers, export_trail, search_trail

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_PARAMETERS = ("user", "table", "column", "policy", "outcome", "since", "until", "hide_console", "at")


async def search(visit: Visit) -> Page | web.Response:
    """Show the matching records and, for a column, who saw it."""
    query, config = _query(visit.query), visit.runtime.config
    if "at" not in visit.query:
        # With its moment and the trail's end in the address, a search gives the same rows to whoever opens it later.
        # The moment alone would not do: a record is written after its request began, `ServeFiles` a minute after.
        end = (await visit.background.call(search_trail, config, AuditQuery(), None, 1)).end
        visit.entry.is_recorded = False
        now = datetime.now(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")
        return redirect(visit.links.to("audit", **visit.query, at=f"{now}~{end}" if end else now))
    found, check = await asyncio.gather(
        visit.background.call(search_trail, config, query, visit.query.get("cursor"), PAGE_SIZE),
        visit.reports.trail_check(),
    )
    visit.audit_query(*_PARAMETERS, found=found.records)
    context = {"found": found, "check": check, "period": (query.since, query.until)}
    if query.column and can_read_back(config):
        readers = await visit.background.call(column_readers, config, query)
        context |= {"readers": visit.slice(readers.rows, 20, "readers_page"), "notes": readers.notes}
    return Page("audit", context)


async def export(visit: Visit) -> web.Response:
    """Send every matching record as CSV."""
    body = await visit.background.call(export_trail, visit.runtime.config, _query(visit.query))
    visit.audit_query(*_PARAMETERS, found=body.count(b"\n") > 1)
    response = respond(body, "text/csv")
    response.headers["Content-Disposition"] = 'attachment; filename="iceveil-audit.csv"'
    return response


async def record(visit: Visit) -> Page | web.Response:
    """Show the records of one query_id."""
    query_id = visit.query.get("id", "")
    if not _UUID.fullmatch(query_id):
        return await _find(visit, query_id)
    found = await _search(visit, AuditQuery(query_id=query_id), f"No record has the query_id {query_id}")
    visit.audit_query("id")
    return Page("record", {"query_id": query_id, "found": found})


async def find_error(visit: Visit) -> Page | web.Response:
    """Find the request that a pasted error came from. The text is posted and never kept, since it may hold a token."""
    return await _find(visit, visit.form.get("error", ""))


async def _find(visit: Visit, error: str) -> Page | web.Response:
    if not error.strip():
        raise BadRequest("Paste a query_id, or an error as the engine printed it")
    if _UUID.fullmatch(query_id := error.strip().lower()):
        return redirect(visit.links.to("record", id=query_id))
    query = AuditQuery(error=error)
    found = await _search(visit, query, "No record has an id in that text, or is a refusal of a table that it names")
    if len({each["query_id"] for each in found.records}) == 1:
        return redirect(visit.links.to("record", id=found.records[0]["query_id"]))
    return Page("audit", {"found": found})


async def _search(visit: Visit, query: AuditQuery, if_none: str) -> AuditPage:
    found = await visit.background.call(search_trail, visit.runtime.config, query, None, PAGE_SIZE)
    if found.records:
        return found
    if found.damaged:
        raise NotFound("No intact record matches, but some are missing or damaged. `iceveil audit verify` names them")
    raise NotFound(f"{if_none}. It may have expired, or be in another replica's trail")


def _query(given: Mapping[str, str]) -> AuditQuery:
    if given.get("outcome") not in (None, *OUTCOMES):
        raise BadRequest(f"The outcome must be one of {', '.join(OUTCOMES)}")
    moment, _, end = given.get("at", "").partition("~")
    try:
        at = parse_time(moment) if "at" in given else None
        since, until = parse_period(given.get("since"), given.get("until"), at)
        table = given.get("table")
        if table and Pattern(table) and "." not in table and "**" not in table:
            table = f"**.{table}"
    except ValueError as error:
        raise BadRequest(str(error)) from None
    texts: dict[str, Any] = {key: given.get(key) for key in ("user", "column", "policy", "outcome")}
    until, source = min(filter(None, (until, at)), default=None), CONSOLE_SOURCE if "hide_console" in given else None
    return AuditQuery(table=table, since=since, until=until, end=end or None, except_source=source, **texts)
