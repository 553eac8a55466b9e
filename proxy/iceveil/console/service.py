"""Routes the console's requests: who is looking, is the form theirs, and which page answers."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import NamedTuple
from urllib.parse import parse_qsl

from aiohttp import web

from iceveil.api import BadRequest, Refusal
from iceveil.catalog.errors import NotFound
from iceveil.config.settings import Console
from iceveil.console import CONSOLE_PATH, audit_pages, pages
from iceveil.console.rendering import Links, Renderer, redirect
from iceveil.console.sign_in import NotAdmitted, SignIn, check_csrf
from iceveil.console.visit import Page, Reports, Visit
from iceveil.rest.bodies import read_body
from iceveil.runtime.build import Runtime
from iceveil.steward.background import Background
from iceveil.telemetry.audit import AuditEntry


class _Route(NamedTuple):
    operation: str
    answer: Callable[[Visit], Awaitable[Page | web.Response]]
    on_refusal: str = "refusal"
    """The template that shows a refusal. A page with a form names its own, so that what was typed stays."""


_ROUTES = {
    ("GET", ""): _Route("ConsoleOverview", pages.overview),
    ("GET", "tables"): _Route("ConsoleTables", pages.tables),
    ("GET", "table"): _Route("ConsoleTable", pages.table),
    ("GET", "view-as"): _Route("ConsoleViewAs", pages.view_as, "view_as"),
    ("GET", "policies"): _Route("ConsolePolicies", pages.policies),
    ("GET", "policy"): _Route("ConsolePolicy", pages.policy),
    ("GET", "audit"): _Route("ConsoleAuditSearch", audit_pages.search, "audit"),
    ("GET", "audit.csv"): _Route("ConsoleAuditExport", audit_pages.export, "audit"),
    ("GET", "record"): _Route("ConsoleAuditRecord", audit_pages.record, "audit"),
    ("POST", "audit"): _Route("ConsoleAuditRecord", audit_pages.find_error, "audit"),
    ("GET", "try"): _Route("ConsoleTryChange", pages.blank_trial),
    ("POST", "try"): _Route("ConsoleTryChange", pages.trial, "trial"),
}
_SIGN_IN_ROUTES = {("GET", "sign-in"), ("POST", "sign-in"), ("GET", "login"), ("GET", "callback")}
_SIGN_IN = "ConsoleSignIn"
_PROCESSES, _PAGE_SECONDS = 2, 120
_MOST_FIELDS = 20
# For the trail, in place of a message that may quote what was typed.
_MISTAKES = {400: "What was entered is not valid", 404: "What was entered names nothing"}


class ConsoleService:
    """Serves /iceveil/console/. `is_stale` says whether the last reload failed or is held."""

    def __init__(self, runtime: Runtime, settings: Console, is_stale: Callable[[], bool]) -> None:
        self._runtime, self._is_stale = runtime, is_stale
        self._links = Links(runtime.config.settings.base_url)
        self._renderer = Renderer(self._links)
        self._sign_in = SignIn(runtime, settings, self._links, self._renderer)
        self._reports, self._background = Reports(runtime), Background(_PROCESSES, _PAGE_SECONDS)

    async def close(self) -> None:
        await asyncio.gather(self._reports.close(), self._background.close())

    async def handle(self, request: web.BaseRequest, path: str, entry: AuditEntry) -> web.StreamResponse:
        entry.operation, name = "Console", path.removeprefix(f"{CONSOLE_PATH}/")
        if path == CONSOLE_PATH:
            return _unrecorded(entry, redirect(self._links.to()))
        if (asset := self._renderer.asset(name.removeprefix("static/"))) is not None:
            return _unrecorded(entry, asset)
        if (request.method, name) in _SIGN_IN_ROUTES:
            return await self._sign_in_step(request, name, entry)
        if (request.method, name) == ("POST", "sign-out"):
            entry.operation = "ConsoleSignOut"
            return self._sign_in.sign_out(request, await self._form(request, is_login=True), entry)
        if route := _ROUTES.get((request.method, name)):
            entry.operation = route.operation
            request["next"] = f"{self._links.to(name)}?{request.rel_url.raw_query_string}".rstrip("?")
        viewer = await self._sign_in.viewer(request, entry)
        if viewer is None:
            # An expired cookie stays: the request may be a script's, and the page's own must find it too.
            return _unrecorded(entry, redirect(self._links.to("sign-in", next=request.get("next"))))

        query = {key: value.strip() for key, value in request.query.items() if value.strip()}
        form: dict[str, str] = {}
        frame = {"viewer": viewer, "query": query, "form": form, "here": name, "is_stale": self._is_stale()}
        frame |= {"warehouses": self._runtime.upstream.warehouses.names, "refusal": None}
        request["page"] = Page(route.on_refusal if route else "refusal", frame)
        if route is None:
            raise NotFound("The console has no such page")
        if request.method == "POST":
            sent = await self._form(request, is_login=False)
            if request.headers.get("Sec-Fetch-Site", "same-origin") == "same-origin":
                form |= sent
            check_csrf(request, sent, viewer.claims)
        entry.outcome, in_force = "allowed", self._runtime.policies
        visit = Visit(viewer, query, form, entry, in_force, self._runtime, self._links, self._reports, self._background)
        try:
            answer = await route.answer(visit)
        except Refusal as refusal:
            entry.reason = _MISTAKES.get(refusal.status)
            raise
        if isinstance(answer, Page):
            return await asyncio.to_thread(self._renderer.html, answer.template, {**frame, **answer.context})
        return answer

    def refuse(self, request: web.BaseRequest, refusal: Refusal, entry: AuditEntry) -> web.Response:
        if page := request.get("page"):
            context = page.context | {"refusal": refusal, "query_id": entry.query_id}
            return self._renderer.html(page.template, context, refusal.status)
        has_ended = (refusal.status == 401 or isinstance(refusal, NotAdmitted)) and entry.operation != _SIGN_IN
        return self._sign_in.page(request, refusal, entry.query_id, ends=has_ended)

    async def _sign_in_step(self, request: web.BaseRequest, name: str, entry: AuditEntry) -> web.Response:
        entry.operation, request["next"] = _SIGN_IN, request.query.get("next", "")
        if request.method == "POST":
            return await self._sign_in.with_token(request, await self._form(request, is_login=True), entry)
        if name == "callback":
            return await self._sign_in.from_provider(request, entry)
        response = await self._sign_in.to_provider(request) if name == "login" else self._sign_in.page(request)
        return _unrecorded(entry, response)

    async def _form(self, request: web.BaseRequest, *, is_login: bool) -> dict[str, str]:
        body = await read_body(request, self._runtime.config.settings.limits, is_login=is_login)
        if len(body) > 3 * pages.MOST_BYTES:
            raise BadRequest(pages.TOO_LONG)
        try:
            return dict(await asyncio.to_thread(parse_qsl, body.decode(), errors="strict", max_num_fields=_MOST_FIELDS))
        except ValueError:
            raise BadRequest("The form could not be read; send it as UTF-8") from None


def _unrecorded(entry: AuditEntry, response: web.Response) -> web.Response:
    """Leave a response unaudited, since it shows nothing of the lake, the policies or the trail."""
    entry.outcome, entry.is_recorded = "allowed", False
    return response
