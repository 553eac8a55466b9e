"""Routes a catalog request, authenticates its caller, and calls its handler."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from aiohttp import web

from iceveil.api import BadRequest, Json, Refusal, parse_name
from iceveil.catalog.errors import NotFound
from iceveil.catalog.tables import DELEGATION
from iceveil.gate.gate import Gate
from iceveil.rest import catalog_config, credentials, listing, request_models, writes
from iceveil.rest.bodies import error_response, json_response, read_json
from iceveil.rest.load_table import load_table
from iceveil.rest.logins import TokenEndpoint, bearer_credential, oauth_error_response
from iceveil.rest.planning import PlanRoutes, report_metrics
from iceveil.rest.request import RestRequest
from iceveil.rest.routes import Operation, RouteKind, parse_route
from iceveil.telemetry.audit import AuditEntry, audited_object

Handler = Callable[[RestRequest], Awaitable[web.StreamResponse]]

_FORWARDED_HEADERS = (DELEGATION, "User-Agent", "X-Client-Version", "traceparent", "tracestate")


def _handlers(planner: PlanRoutes) -> dict[Operation, Handler]:
    return {
        Operation.GetConfig: catalog_config.get_config,
        Operation.ListNamespaces: listing.list_namespaces,
        Operation.LoadNamespaceMetadata: listing.load_namespace,
        Operation.NamespaceExists: listing.exists,
        Operation.ListFunctions: listing.list_functions,
        Operation.LoadFunction: listing.load_function,
        Operation.ListTables: partial(listing.list_children, "table"),
        Operation.TableExists: listing.exists,
        Operation.ListViews: partial(listing.list_children, "view"),
        Operation.LoadView: listing.load_view,
        Operation.ViewExists: listing.exists,
        Operation.LoadTable: load_table,
        Operation.LoadCredentials: credentials.load_credentials,
        Operation.ReportMetrics: report_metrics,
        Operation.SignRequest: credentials.sign_request,
        Operation.PlanTableScan: planner.plan,
        Operation.FetchPlanningResult: planner.poll,
        Operation.CancelPlanning: planner.cancel,
        Operation.FetchScanTasks: planner.tasks,
        Operation.CreateNamespace: writes.create_namespace,
        Operation.DropNamespace: writes.drop,
        Operation.UpdateProperties: writes.update_properties,
        Operation.CreateTable: partial(writes.new_table, "create"),
        Operation.RegisterTable: partial(writes.new_table, "register"),
        Operation.UpdateTable: writes.update_table,
        Operation.DropTable: writes.drop,
        Operation.UnregisterTable: writes.unregister_table,
        Operation.RenameTable: partial(writes.rename, "table"),
        Operation.CommitTransaction: writes.commit_transaction,
        Operation.CreateView: writes.create_view,
        Operation.RegisterView: writes.register_view,
        Operation.ReplaceView: writes.replace_view,
        Operation.DropView: writes.drop,
        Operation.RenameView: partial(writes.rename, "view"),
    }


class CatalogApi:
    """The Iceberg REST API, as the middleware calls it."""

    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._handlers = _handlers(PlanRoutes())
        self._tokens = TokenEndpoint(gate)

    async def handle(self, request: web.BaseRequest, path: str, entry: AuditEntry) -> web.StreamResponse:
        """Parse the path, authenticate the caller, and call the operation's handler."""
        try:
            route = parse_route(request.method, path)
        except Refusal:
            entry.outcome = "denied"
            raise
        operation = route.operation
        entry.operation = operation.id
        if operation.access is RouteKind.LOGIN:
            return await self._tokens.handle(request, entry)

        callers = self._gate.callers
        session = await callers.authenticator.identify(bearer_credential(request))
        entry.principal = session.principal
        headers = _forwarded(request)
        entry.properties["access_delegation_mode"] = headers.get(DELEGATION)
        if operation.access is RouteKind.ACTION:
            body = await read_json(request, self._gate.settings.limits, request_models.PluginAction)
            caller = await callers.resolve(entry, session, body.get("warehouse"), headers)
            return await _act(RestRequest(request, route, caller, self._gate), body)
        outcome = entry.outcome
        # The path is read with the shortest prefix that is a warehouse's or a listing's.
        while True:
            place = request.query.get("warehouse") if route.operation.access is RouteKind.CONFIG else route.prefix
            try:
                call = RestRequest(request, route, await callers.resolve(entry, session, place, headers), self._gate)
                break
            except NotFound:
                if route.alternative is None:
                    raise
                route = route.alternative
                entry.operation, entry.outcome = route.operation.id, outcome
        try:
            return await self._handlers[route.operation](call)
        finally:
            _audit_target(call)

    def refuse(self, request: web.BaseRequest, refusal: Refusal, entry: AuditEntry) -> web.Response:
        """Render a refusal as an Iceberg error, or as an OAuth error at the token endpoint."""
        if entry.operation == Operation.GetToken.id:
            return oauth_error_response(refusal, entry.query_id)
        # Java repeats any request that is told to retry, a commit included.
        return error_response(refusal, entry.query_id, may_retry=not entry.has_intent)


def _audit_target(call: RestRequest) -> None:
    """Name the path's resource in the record of a request that ended before any verdict."""
    entry = call.caller.entry
    if not (entry.accessed or entry.modified) and "namespace" in call.route.parameters:
        objects = entry.modified if call.route.operation.access is RouteKind.WRITE else entry.accessed
        with suppress(BadRequest):
            objects.append(audited_object(call.target))


def _forwarded(request: web.BaseRequest) -> dict[str, str]:
    sent = request.headers
    return {
        name: value
        for name in _FORWARDED_HEADERS
        if (value := sent.get(name)) and value.isascii() and value.isprintable()
    }


async def _act(call: RestRequest, body: Json) -> web.Response:
    try:
        resource = call.named(parse_name(body["table"]), "table") if body.get("table") else None
    except ValueError as error:
        raise BadRequest(str(error)) from None
    if resource and len(resource.name) < 2:
        raise BadRequest(f"{resource} is not the full name of a table, such as sales.orders")
    plugin, action = call.route.parameters["plugin"], call.route.parameters["action"]
    return json_response(await call.gate.write.act(call.caller, plugin, action, body, resource))
