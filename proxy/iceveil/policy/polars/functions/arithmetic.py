"""Arithmetic on numbers, dates and timestamps.

Integers and decimals are exact or fail, and anything with a float in it is a double. The time zone is always UTC.
"""

import math
import operator
from collections.abc import Callable
from decimal import Decimal
from functools import partial

import polars as pl
from pyiceberg import types as t

from iceveil.policy.polars.functions import (
    ConstantParameter,
    Function,
    anything,
    constant_where,
    date_or_timestamp,
    integer,
    number,
    string,
)
from iceveil.policy.polars.typed import (
    EXACT,
    INTEGERS,
    NANOS,
    Typed,
    big,
    cast,
    constant,
    derive,
    digits_at,
    from_units,
    in_calendar,
    scale_of,
    to_units,
)
from iceveil.policy.tree import MAX_DIGITS, PolicyError, literal

DOUBLE = t.DoubleType()
Operation = Callable[[pl.Expr, pl.Expr], pl.Expr]
# Polars' name for each unit, and the most seconds that it lasts.
UNITS = {
    "year": ("y", 366 * 86400),
    "quarter": ("q", 92 * 86400),
    "month": ("mo", 31 * 86400),
    "week": ("w", 7 * 86400),
    "day": ("d", 86400),
    "hour": ("h", 3600),
    "minute": ("m", 60),
    "second": ("s", 1),
}
PARTS = ("year", "quarter", "month", "day", "hour", "minute", "second")
_MOST_YEARS = 10_000


def _are(kinds: tuple[type, ...], *values: Typed) -> bool:
    return all(isinstance(value.type, kinds) for value in values)


def _exact(units: pl.Expr, scale: int, *inputs: Typed, digits: int | None = None) -> Typed:
    """By default the result has at most one digit more than the widest input, as a sum or a rounding has."""
    digits = digits or max(digits_at(each.type, scale) for each in inputs) + 1
    type_ = t.LongType() if _are(INTEGERS, *inputs) else t.DecimalType(MAX_DIGITS, scale)
    return derive(from_units(units, type_, digits), type_, *inputs, can_fail=True)


def _double(value: Typed) -> pl.Expr:
    return cast(value, DOUBLE).expr


def _at_one_scale(operation: Operation, a: Typed, b: Typed) -> Typed:
    scale = max(scale_of(a.type), scale_of(b.type))
    return _exact(operation(to_units(a, scale), to_units(b, scale)), scale, a, b)


def _add(operation: Operation, a: Typed, b: Typed) -> Typed:
    if isinstance(a.type, t.DateType):
        return _date_add("day", _add(operation, constant(literal(0)), integer(b)), a)
    a, b = number(a), number(b)
    if _are(EXACT, a, b):
        return _at_one_scale(operation, a, b)
    return derive(operation(_double(a), _double(b)), DOUBLE, a, b)


def _multiply(a: Typed, b: Typed) -> Typed:
    if not _are(EXACT, a, b):
        return derive(_double(a) * _double(b), DOUBLE, a, b)
    scale = scale_of(a.type) + scale_of(b.type)
    if scale > MAX_DIGITS:
        raise PolicyError(f"a product has more than {MAX_DIGITS} digits after the point")
    left, right = to_units(a, scale_of(a.type)), to_units(b, scale_of(b.type))
    digits = digits_at(a.type, scale_of(a.type)) + digits_at(b.type, scale_of(b.type))
    if digits <= MAX_DIGITS:
        return _exact(left * right, scale, a, b, digits=digits)
    cannot_wrap = (left.cast(pl.Float64) * right.cast(pl.Float64)).abs() < 1.5e38
    return _exact(pl.when(cannot_wrap).then(left * right), scale, a, b, digits=digits)


def _quotient(dividend: pl.Expr, divisor: pl.Expr) -> pl.Expr:
    # Polars divides by a scalar by multiplying with its reciprocal, so that 49 / 49 < 1. Adding zeros makes a column.
    zeros = (dividend > math.inf).cast(pl.Float64)
    return dividend / (pl.when(divisor != 0).then(divisor) + zeros)


def divide(a: Typed, b: Typed) -> Typed:
    """The quotient as a double."""
    return derive(_quotient(_double(a), _double(b)), DOUBLE, a, b, can_fail=True)


def _divide_as_trino(a: Typed, b: Typed) -> Typed:
    if _are(INTEGERS, a, b):
        return _at_one_scale(lambda x, y: x.abs() // y.abs() * x.sign() * y.sign(), a, b)
    if _are(EXACT, a, b):
        raise PolicyError("Trino's division of decimals is not supported; cast one side to DOUBLE")
    return divide(a, b)


def _remainder(a: Typed, b: Typed) -> Typed:
    if not _are(EXACT, a, b):
        raise PolicyError("% takes integers and decimals")
    return _at_one_scale(lambda x, y: x.abs() % y.abs() * x.sign(), a, b)


def _negate(value: Typed) -> Typed:
    if _are(INTEGERS, value):
        return _exact(big(0) - to_units(value, 0), 0, value)
    return derive(-value.expr, value.type, value)


def _abs(value: Typed) -> Typed:
    if _are(INTEGERS, value):
        return _exact(to_units(value, 0).abs(), 0, value)
    return derive(value.expr.abs(), value.type, value)


def _floor(value: Typed) -> Typed:
    if not _are(EXACT, value):
        return derive(value.expr.floor(), value.type, value)
    scale = scale_of(value.type)
    return _exact(to_units(value, scale) // big(10**scale), 0, value)


def _ceil(value: Typed) -> Typed:
    if not _are(EXACT, value):
        return derive(value.expr.ceil(), value.type, value)
    scale = scale_of(value.type)
    return _exact(big(0) - to_units(value, scale) // big(-(10**scale)), 0, value)


def _round(value: Typed, digits: int = 0) -> Typed:
    if _are(EXACT, value):
        digits = min(digits, scale_of(value.type))
        units = to_units(value, digits)
        return _exact(units * big(10**-digits) if digits < 0 else units, max(digits, 0), value)
    if digits >= 0:
        return derive(_double(value).round(digits, mode="half_away_from_zero"), DOUBLE, value)
    multiples = _quotient(_double(value), pl.lit(10.0**-digits)).round(mode="half_away_from_zero")
    return derive(multiples * 10.0**-digits, DOUBLE, value)


def _bucket(value: Typed, width: int | float | Decimal) -> Typed:
    step = constant(literal(width))
    if _are(EXACT, value, step):
        return _at_one_scale(lambda x, y: x // y * y, value, step)
    return derive(_quotient(_double(value), _double(step)).floor() * _double(step), DOUBLE, value)


def _unit(name: str) -> str:
    unit = name.lower().removesuffix("s")
    if unit not in UNITS:
        raise PolicyError(f"the unit must be one of {', '.join(UNITS)}")
    return unit


def _code(unit: str, value: Typed) -> str:
    code, seconds = UNITS[unit]
    if isinstance(value.type, t.DateType) and seconds < 86400:
        raise PolicyError(f"a date has no {unit}")
    return code


def date_trunc(unit: str, value: Typed) -> Typed:
    """The start of the period, in the value's own type. Weeks start on Monday."""
    result = in_calendar(value.expr, value.type).dt.truncate("1" + _code(unit, value))
    return derive(result, value.type, value, can_fail=True)


def _date_add(unit: str, count: Typed, value: Typed) -> Typed:
    if isinstance(value.type, NANOS):
        raise PolicyError("cast a nanosecond timestamp to TIMESTAMP before adding to it")
    most = _MOST_YEARS * UNITS["year"][1] // UNITS[unit][1]
    steps = count.expr.cast(pl.Int64)
    offset = pl.when(steps.is_between(-most, most)).then(steps).cast(pl.String) + _code(unit, value)
    result = in_calendar(in_calendar(value.expr, value.type).dt.offset_by(offset), value.type)
    return derive(result, value.type, count, value, can_fail=True)


def _part(name: str, value: Typed) -> Typed:
    timestamp = cast(value, t.TimestampType()) if isinstance(value.type, t.DateType) else value
    part = getattr(in_calendar(timestamp.expr, timestamp.type).dt, name)()
    return derive(part.cast(pl.Int64), t.LongType(), value, can_fail=True)


_DIGITS = constant_where(integer, lambda digits: abs(digits) <= 18, "round takes from -18 to 18 digits")
_WIDTH = constant_where(number, lambda width: width > 0, "a bucket's width must be above zero")

FUNCTIONS = {
    "+": Function(partial(_add, operator.add), (anything, anything)),
    "-": Function(partial(_add, operator.sub), (anything, anything)),
    "*": Function(_multiply, (number, number)),
    "/": Function(divide, (number, number)),
    "TRINO /": Function(_divide_as_trino, (number, number)),
    "%": Function(_remainder, (number, number)),
    "NEGATE": Function(_negate, (number,)),
    "abs": Function(_abs, (number,)),
    "floor": Function(_floor, (number,)),
    "ceil": Function(_ceil, (number,)),
    "round": Function(_round, (number, _DIGITS), optional=1),
    "bucket_number": Function(_bucket, (number, _WIDTH)),
    **{name: Function(partial(_part, name), (date_or_timestamp,)) for name in PARTS},
    "date_trunc": Function(date_trunc, (ConstantParameter(string, _unit), date_or_timestamp)),
    "date_add": Function(_date_add, (ConstantParameter(string, _unit), integer, date_or_timestamp)),
}
