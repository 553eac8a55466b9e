"""Turns EXISTS and IN (SELECT ...) into look-ups that one read of the mapping table can settle."""

from collections.abc import Callable
from dataclasses import dataclass

from sqlglot import exp

from iceveil.api import ExpressionError, Name, fold_case
from iceveil.policy.sql.grammar import allow_only, dotted_name, unsupported
from iceveil.policy.sql.render import render
from iceveil.policy.tree import NULL, TRUE, Call, Column, Exists, Node, Value, call, operands, rewrite, walk

Convert = Callable[[exp.Expr], Node]
_FORM = "a subquery has the form SELECT [DISTINCT] value FROM namespace.table [alias] [WHERE condition]"
_MOST_ALTERNATIVES = 16


@dataclass(frozen=True)
class _Query:
    table: Name
    alias: str
    selected: tuple[Node, ...]
    terms: tuple[Node, ...]

    def is_inner(self, column: Node) -> bool:
        return isinstance(column, Column) and len(column.path) > 1 and fold_case(column.path[0]) == self.alias

    def inner(self, node: Node) -> Node:
        """The node over the mapping table's own column names."""
        if any(isinstance(part, Value) for part in walk(node)):
            raise ExpressionError("in a subquery, val can only be compared with a column, as in m.id = val")
        return rewrite(
            node, lambda part: Column(part.path[1:]) if isinstance(part, Column) and self.is_inner(part) else part
        )

    def sides(self, node: Node) -> set[bool]:
        """For each column that the node reads, whether it has the mapping table's alias."""
        return {self.is_inner(part) for part in walk(node) if isinstance(part, Column | Value)}


def exists(select: exp.Expr, convert: Convert) -> Node:
    """`EXISTS (select)`."""
    query = _read(select, convert)
    return _look_up(query, query.terms)


def in_subquery(value: Node, select: exp.Expr, convert: Convert) -> Node:
    """`value IN (select)`, with SQL's rule that a NULL on either side makes a miss unknown."""
    query = _read(select, convert)
    if len(query.selected) != 1 or len(select.expressions) != 1:
        raise unsupported(select, "IN needs one selected value; use EXISTS to match on several")
    key = query.inner(query.selected[0])
    found = _look_up(query, query.terms, pairs=((key, value),))
    has_null = _look_up(query, query.terms, where=(call("IS NULL", key),))
    unknown = call("OR", has_null, call("AND", call("IS NULL", value), _look_up(query, query.terms)))
    return call("OR", found, call("AND", NULL, unknown))


def _read(select: exp.Expr, convert: Convert) -> _Query:
    source = select.args.get("from_")
    if not isinstance(select, exp.Select) or source is None or not isinstance(source.this, exp.Table):
        raise unsupported(select, _FORM)
    allow_only(select, "expressions", "from_", "where", "distinct", hint=_FORM)
    for clause in (select.args.get("distinct"), source.this.args.get("alias")):
        if clause is not None:
            allow_only(clause, "this", hint=_FORM)
    table = dotted_name(source.this)
    if len(table) < 2:
        raise ExpressionError(f"name the mapping table {table[0]} with its namespace")
    selected = tuple(convert(each.unalias()) for each in select.expressions if not isinstance(each, exp.Star))
    where = convert(select.args["where"].this) if select.args.get("where") else TRUE
    if any(isinstance(part, Exists) for node in (where, *selected) for part in walk(node)):
        raise ExpressionError("a subquery inside a subquery is not supported")
    return _Query(table, fold_case(source.this.alias or table[-1]), selected, operands(where, "AND"))


def _look_up(
    query: _Query, terms: tuple[Node, ...], where: tuple[Node, ...] = (), pairs: tuple[tuple[Node, Node], ...] = ()
) -> Node:
    look_ups = []
    for alternative in _alternatives(query, terms):
        split = [(term, _correlation(query, term)) for term in alternative]
        own = [query.inner(term) for term, pair in split if pair is None]
        correlated = [pair for _, pair in split if pair is not None]
        # Nobody means m.region = region as a comparison of a column with itself.
        bare_names = sorted(name for key, arg in correlated for name in _names(arg) - _names(key))
        keys, args = (tuple(pair[side] for pair in (*pairs, *correlated)) for side in (0, 1))
        look_ups.append(Exists(query.table, call("AND", TRUE, *where, *own), keys, args, tuple(bare_names)))
    return call("OR", *look_ups)


def _names(node: Node) -> set[str]:
    return {fold_case(part.path[0]) for part in walk(node) if isinstance(part, Column)}


def _alternatives(query: _Query, terms: tuple[Node, ...]) -> list[tuple[Node, ...]]:
    """Multiply out each OR that reads both tables: a row passes A AND (B OR C) if it passes A AND B or A AND C."""
    found: list[tuple[Node, ...]] = [()]
    for term in terms:
        options: list[tuple[Node, ...]] = [(term,)]
        if isinstance(term, Call) and term.name == "OR" and len(query.sides(term)) == 2:
            options = [each for option in term.args for each in _alternatives(query, operands(option, "AND"))]
        found = [(*start, *option) for start in found for option in options]
        if len(found) > _MOST_ALTERNATIVES:
            raise ExpressionError(f"a subquery has more than {_MOST_ALTERNATIVES} alternatives that read both tables")
    return found


def _correlation(query: _Query, term: Node) -> tuple[Node, Node] | None:
    """The mapping table's side and the governed row's side of an equality; None for a term on the former alone."""
    sides = [query.sides(arg) for arg in term.args] if isinstance(term, Call) and term.name == "=" else []
    if isinstance(term, Call) and sides in ([{True}, {False}], [{False}, {True}]):
        inner, outer = term.args if sides[0] == {True} else term.args[::-1]
        return query.inner(inner), outer
    unclear = any(
        isinstance(part, Call) and part.name == "=" and all(query.sides(arg) == {False} for arg in part.args)
        for part in walk(term)
    )
    if unclear or len(query.sides(term)) == 2:
        raise ExpressionError(
            f"{render(term)} is not supported in a subquery; write each of the mapping table's columns with its alias, "
            "and compare them with the governed table's by = alone, as in m.region = region"
        )
    return None
