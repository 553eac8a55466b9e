"""Refuses changes that would drop a marking or forge a stop, and marks new snapshots as their inputs are."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from iceveil.api import (
    BadRequest,
    Change,
    Conflict,
    Context,
    Json,
    Name,
    Refusal,
    Resource,
    Table,
    did_you_mean,
    fold_case,
    format_name,
    loose_name,
)
from iceveil_plugins.markings.document import MarkingsIndex
from iceveil_plugins.markings.metadata import (
    MARKINGS,
    Origins,
    added_markings,
    check_input_count,
    declared_inputs,
    has_update,
    inherited_origins,
    is_reserved,
    lapsed_approvals,
    marking_denial,
    markings_property,
    new_snapshots,
    on_snapshots,
    recorded_columns,
    snapshots_of,
    split_markings,
    stopped,
    stops_of,
    summary_keys,
    updates_of,
)

_LOADS_AT_ONCE = 8
_NO_PARENT = (None, -1)


@dataclass(frozen=True, slots=True)
class LineageInput:
    """An input table, and the markings that it passes on."""

    exists: bool
    markings: frozenset[str]
    stopped: frozenset[str]
    upstream: frozenset[Name]
    """Its own inputs, where its snapshots may not show their markings yet."""
    awaited: frozenset[str] | None
    """If every snapshot records its markings, those of the sources that were marked afterwards."""

    def takes(self, offered: frozenset[str]) -> frozenset[str]:
        """Select the markings that this table inherits, of those that its own inputs offer."""
        return offered - self.stopped if self.awaited is None else offered & self.awaited


async def load_inputs(
    context: Context, declared: MarkingsIndex, output: Resource, names: Iterable[Name], pending: Sequence[Change] = ()
) -> dict[Name, LineageInput]:
    """Load the named tables of the output's warehouse, with what each passes on once `pending` is committed."""
    slots = asyncio.Semaphore(_LOADS_AT_ONCE)

    async def load(name: Name) -> tuple[Name, LineageInput]:
        async with slots:
            table = await context.load_table(Resource(name, "table", output.warehouse))
        commits = [change for change in pending if loose_name(change.resource.name) == loose_name(name)]
        return name, _input(declared, name, table, commits)

    found: dict[Name, LineageInput] = {}
    wanted = set(names)
    while wanted:
        found.update(await asyncio.gather(*map(load, wanted)))
        wanted = {name for each in found.values() for name in each.upstream} - found.keys()
    return _propagate(found)


def _input(declared: MarkingsIndex, name: Name, table: Table | None, commits: Sequence[Change]) -> LineageInput:
    arriving = [snapshot for change in commits for snapshot in new_snapshots(change.body)]
    upstream = frozenset[Name]().union(*map(declared_inputs, arriving))
    check_input_count(upstream)
    recorded = set(map(markings_property, snapshots_of(table)))
    # A new schema may bring a column that ends the stops.
    adds_schema = any(has_update(change.body, "add-schema") for change in commits)
    stops = frozenset[str]() if adds_schema else stopped(name, table)
    markings = declared.at_source(name) | (on_snapshots(table).union(*map(added_markings, arriving)) - stops)
    # A snapshot that records no markings is older than its lineage, or was written around the proxy.
    is_recorded = recorded and None not in recorded and not arriving
    awaited = declared.at_ancestors(name) - markings - stops if is_recorded else None
    if awaited or not is_recorded:
        upstream |= declared.inputs_of(name)
    return LineageInput(table is not None or bool(commits), markings, stops, upstream, awaited)


def _propagate(inputs: dict[Name, LineageInput]) -> dict[Name, LineageInput]:
    """Pass markings down the lineage until nothing changes, which also ends a cycle."""
    while True:
        spread = {
            name: replace(each, markings=each.markings.union(*(each.takes(inputs[n].markings) for n in each.upstream)))
            for name, each in inputs.items()
        }
        if spread == inputs:
            return inputs
        inputs = spread


async def review_change(context: Context, declared: MarkingsIndex, change: Change) -> Json | None:
    """Review a change, and return a new body for a commit that needs one."""
    if change.kind == "commit":
        return await _review_commit(context, declared, change)
    if change.kind == "create":
        _refuse_reserved(change.body.get("properties") or ())
    elif change.kind == "register":
        await _review_register(context, declared, change)
    elif change.kind == "rename" and change.destination:
        await _review_rename(context, declared, change, change.destination)
    return None


async def _review_commit(context: Context, declared: MarkingsIndex, change: Change) -> Json | None:
    checked = [(action, _checked_update(action, update, change.table)) for action, update in updates_of(change.body)]
    _check_expiries(change)
    marked = await mark_snapshots(context, declared, change)
    updates = [{**u, "snapshot": next(marked)} if action == "add-snapshot" else u for action, u in checked]
    if (
        change.table
        and has_update(change.body, "add-schema")
        and (tied := recorded_columns(change.resource.name, change.table))
    ):
        updates.append({"action": "set-properties", "updates": tied})
    # The columns that ended a stop may leave with the schemas, while their values stay in the table's files.
    if has_update(change.body, "remove-schemas") and (
        approvals := lapsed_approvals(change.resource.name, change.table)
    ):
        updates.append({"action": "remove-properties", "removals": approvals})
    body = {**change.body, "requirements": _pinned_requirements(change), "updates": updates}
    return None if body == change.body else body


def _pinned_requirements(change: Change) -> list[Json]:
    """The commit must land on the table that was reviewed, and not on one that took its name meanwhile."""
    requirements = change.body.get("requirements") or []
    if not isinstance(requirements, list):
        raise BadRequest("A commit's `requirements` must be a list")
    pin = {"type": "assert-table-uuid", "uuid": change.table.uuid} if change.table else {"type": "assert-create"}
    if pin in requirements or (change.table and not change.table.uuid):
        return requirements
    if change.table is None or {"type": "assert-create"} in requirements:
        raise Conflict(f"The table {change.resource} {'already exists' if change.table else 'does not exist'}")
    return [*requirements, pin]


def _checked_update(action: str, update: Json, table: Table | None) -> Json:
    if action == "set-properties":
        return {
            key: _without_repeats(value, table) if isinstance(value, dict) else value for key, value in update.items()
        }
    if action == "remove-properties":
        _refuse_reserved(key for value in update.values() if isinstance(value, list) for key in value)
    elif action == "assign-uuid" and table and table.uuid and str(update.get("uuid")).lower() != table.uuid.lower():
        raise Refusal("A table's uuid cannot be changed: the records of its markings are bound to it")
    return update


def _without_repeats(properties: Json, table: Table | None) -> Json:
    """A replace may send the table's own properties back. Forwarded, they could undo a withdrawal made meanwhile."""
    current = table.properties if table else {}
    kept = {
        key: value for key, value in properties.items() if not (is_reserved(key) and (key, value) in current.items())
    }
    _refuse_reserved(kept)
    return kept


def _refuse_reserved(keys: Iterable[object]) -> None:
    for key in keys:
        if is_reserved(str(key)):
            raise Refusal(
                f"The table property {key} is reserved for markings. Markings and inputs are snapshot properties; "
                "stops are changed with `iceveil markings`"
            )


def _check_expiries(change: Change) -> None:
    """A snapshot that lands after this review may carry a marking that the caller does not hold."""
    known = {snapshot["snapshot-id"] for snapshot in (*snapshots_of(change.table), *new_snapshots(change.body))}
    for ids in (
        update.get("snapshot-ids") for action, update in updates_of(change.body) if action == "remove-snapshots"
    ):
        if not isinstance(ids, list) or any(type(each) is not int for each in ids):
            raise BadRequest("remove-snapshots needs a list of whole numbers as its `snapshot-ids`")
        if unknown := set(ids) - known:
            raise Conflict(f"The table has no snapshot {min(unknown)} to remove")


async def _review_register(context: Context, declared: MarkingsIndex, change: Change) -> None:
    table = change.table or await context.load_table(change.resource)
    if change.body.get("overwrite") and (marked := on_snapshots(table)):
        raise Refusal(f"Registering over {change.resource} would lose the marking {', '.join(sorted(marked))}")
    if owed := await _owed(context, declared, change.resource):
        raise _unmarked_arrival(change, change.resource, owed)


async def _review_rename(context: Context, declared: MarkingsIndex, change: Change, destination: Resource) -> None:
    old, new = change.resource.name, destination.name
    refusal = f"{change.resource} cannot be renamed to {destination}"
    if lost := declared.at_source(old) - declared.at_source(new):
        raise Refusal(f"{refusal}: it would lose the marking {', '.join(sorted(lost))}. List the new name first")
    if inputs := declared.inputs_of(old) - declared.inputs_of(new):
        names = ", ".join(sorted(map(format_name, inputs)))
        raise Refusal(f"{refusal}: it would no longer inherit markings from {names}. Add the new name to lineage first")
    if stops := stops_of(old, change.table):
        raise Refusal(f"{refusal}: a stop of {', '.join(sorted(stops))} is bound to its name. Withdraw that first")
    if declared.inputs_of(new) - declared.inputs_of(old):
        owed = await _owed(context, declared, destination)
        if lacking := {
            m for s in snapshots_of(change.table) for m in owed.keys() - split_markings(markings_property(s))
        }:
            raise _unmarked_arrival(change, destination, {marking: owed[marking] for marking in lacking})


async def _owed(context: Context, declared: MarkingsIndex, output: Resource) -> Origins:
    """The markings that a commit to this name would inherit."""
    names = declared.inputs_of(output.name)
    inputs = await load_inputs(context, declared, output, names)
    offered = from_inputs({name: inputs[name] for name in names})
    return {marking: offered[marking] for marking in offered.keys() - declared.at_source(output.name)}


def _unmarked_arrival(change: Change, output: Resource, markings: Origins) -> Refusal:
    for marking in sorted(markings):
        change.record(marking_denial(marking, markings[marking], output, applies=True))
    return Refusal(
        f"{output} inherits the marking {', '.join(sorted(markings))} from its inputs, and snapshots written under "
        "another name may lack it. Write to the table itself"
    )


async def mark_snapshots(context: Context, declared: MarkingsIndex, change: Change) -> Iterator[Json]:
    """Return the commit's new snapshots, in order, with their markings in their summaries."""
    snapshots = new_snapshots(change.body)
    if not snapshots:
        return iter(())
    lineage = declared.inputs_of(change.resource.name)
    named = frozenset[Name]().union(*map(declared_inputs, snapshots))
    check_input_count(named)
    inputs = await load_inputs(context, declared, change.resource, lineage | named, change.others)
    if missing := sorted(name for name in lineage | named if not inputs[name].exists and name != change.resource.name):
        raise BadRequest(
            f"Unknown input of {change.resource}: there is no table {', '.join(map(format_name, missing))}"
        )

    known = {key: snapshot for snapshot in snapshots_of(change.table) for key in _keys(snapshot)}
    marked = []
    for snapshot in snapshots:
        own_inputs = {name: inputs[name] for name in lineage | declared_inputs(snapshot)}
        origins = _united(
            [_from_writer(declared, snapshot), from_inputs(own_inputs), *_from_related_snapshots(snapshot, known)]
        )
        _check_held(declared, change, origins)
        marked.append(_with_summary_keys(snapshot, summary_keys(origins) if origins or lineage else {}))
        known.update(dict.fromkeys(_keys(snapshot), marked[-1]))
    return iter(marked)


def _from_writer(declared: MarkingsIndex, snapshot: Json) -> Origins:
    added = added_markings(snapshot)
    for marking in sorted(added - declared.markings.keys()):
        hint = did_you_mean(marking, declared.markings)
        raise BadRequest(f"Unknown marking {marking} in {MARKINGS}" + (f" ({hint})" if hint else ""))
    return {marking: {"writer"} for marking in added}


def from_inputs(inputs: Mapping[Name, LineageInput]) -> Origins:
    """Map each marking of these input tables to the inputs that it comes from."""
    return _united({m: {f"input {format_name(name)}"} for m in each.markings} for name, each in inputs.items())


def _from_related_snapshots(snapshot: Json, known: Mapping[str, Json]) -> Iterator[Origins]:
    relatives = {
        "parent": snapshot.get("parent-snapshot-id"),
        "cherry-pick": (snapshot.get("summary") or {}).get("source-snapshot-id"),
    }
    for relation, relative in relatives.items():
        if relative in _NO_PARENT:
            continue
        if str(relative) not in known:
            # It may have been marked and just expired, or be about to land.
            raise Conflict(
                f"The table has no snapshot {relative}, so the markings of the new one's {relation} are unknown"
            )
        yield inherited_origins(known[str(relative)], relation)
    # Removing a snapshot and adding it again, under any id, must not clear its markings.
    yield from (inherited_origins(known[key], "copy") for key in _keys(snapshot) if key in known)


def _keys(snapshot: Json) -> list[str]:
    """What a snapshot is known by: its id, and its list of files."""
    return [str(snapshot[key]) for key in ("snapshot-id", "manifest-list") if key in snapshot]


def _united(parts: Iterable[Origins]) -> Origins:
    united: dict[str, set[str]] = defaultdict(set)
    for part in parts:
        for marking, origins in part.items():
            united[marking].update(origins)
    return united


def _check_held(declared: MarkingsIndex, change: Change, origins: Origins) -> None:
    # A stopped marking is still recorded, so that withdrawing the stop covers what was written meanwhile.
    needed = origins.keys() - stopped(change.resource.name, change.table)
    lacking = sorted(marking for marking in needed if not declared.holds(change.principal, marking))
    for marking in sorted(origins):
        change.record(marking_denial(marking, origins[marking], change.resource, applies=marking in lacking))
    if lacking:
        raise Refusal(
            f"The commit would give {change.resource} the marking {', '.join(lacking)}, which you do not hold"
        )


def _with_summary_keys(snapshot: Json, keys: Mapping[str, str]) -> Json:
    given = snapshot.get("summary") or {}
    summary = {key: value for key, value in given.items() if not fold_case(key).startswith(MARKINGS)}
    if summary == given and not keys:
        return snapshot
    # Format version 1 allows a snapshot with no summary, but no summary without an operation.
    return {**snapshot, "summary": {"operation": "overwrite", **summary, **keys}}
