"""Decimal arithmetic and casts at the edges of each type, against Python's exact fractions."""

import math
from decimal import Decimal
from fractions import Fraction
from functools import cache
from itertools import product

import polars as pl
import pytest
from pyiceberg.types import DecimalType, IntegerType, LongType

from iceveil.policy.polars.compiler import apply
from iceveil.policy.polars.typed import Typed, cast, constant, dtype, scale_of
from iceveil.policy.tree import literal

SHAPES = [(1, 0), (2, 2), (15, 2), (18, 0), (19, 0), (20, 1), (37, 0), (37, 19), (38, 0), (38, 2), (38, 38)]
DECIMALS = [DecimalType(*shape) for shape in SHAPES]
TYPES = [IntegerType(), LongType(), *DECIMALS]
OPERATIONS = {
    "+": lambda a, b: a + b,
    "-": lambda a, b: a - b,
    "*": lambda a, b: a * b,
    "%": lambda a, b: a - math.trunc(a / b) * b if b else None,
}


@cache
def limits(type_):
    return (
        (1 - 10**type_.precision, 10**type_.precision - 1) if isinstance(type_, DecimalType) else (type_.min, type_.max)
    )


@cache
def samples(type_):
    low, high = limits(type_)
    units = {sign * n for n in (0, 1, 5, 49, 50, 4999, 5000, high // 2, high // 2 + 1, high) for sign in (1, -1)}
    return [Fraction(n, 10 ** scale_of(type_)) for n in sorted({low, *units}) if low <= n <= high]


def series(values, type_):
    scale = scale_of(type_)
    return pl.Series(
        [Decimal(f"{v * 10**scale}E-{scale}") if isinstance(type_, DecimalType) else int(v) for v in values],
        dtype=dtype(type_),
    )


def fitted(value, type_):
    low, high = limits(type_)
    return value if value is not None and low <= value * 10 ** scale_of(type_) <= high else None


def rounded(value, digits):
    step = Fraction(10) ** -digits
    return math.floor(abs(value) / step + Fraction(1, 2)) * step * (-1 if value < 0 else 1)


def assert_exact(frame, result, expected):
    found = frame.select(result.expr).to_series()
    assert found.dtype == dtype(result.type)
    (low, high), unit = limits(result.type), 10 ** scale_of(result.type)
    units = (None if v is None else v * unit for v in expected)
    assert found.to_physical().to_list() == [n if n is not None and low <= n <= high else None for n in units]


@pytest.mark.parametrize("source", TYPES, ids=str)
def test_a_cast_rounds_half_away_from_zero_and_is_null_if_it_does_not_fit(source):
    values = samples(source)
    frame = pl.DataFrame({"a": series(values, source)})
    for target in TYPES:
        assert_exact(frame, cast(Typed(pl.col("a"), source), target), [rounded(v, scale_of(target)) for v in values])


@pytest.mark.parametrize("type_", TYPES, ids=str)
def test_round_floor_and_ceil_are_exact_or_null(type_):
    values, column = samples(type_), Typed(pl.col("a"), type_)
    frame = pl.DataFrame({"a": series(values, type_)})
    for digits in (-18, -2, -1, 0, 1, 18):
        assert_exact(frame, apply("round", [column, constant(literal(digits))]), [rounded(v, digits) for v in values])
    assert_exact(frame, apply("floor", [column]), map(math.floor, values))
    assert_exact(frame, apply("ceil", [column]), map(math.ceil, values))


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("left", TYPES, ids=str)
def test_arithmetic_is_exact_or_null(name, left):
    for right in TYPES:
        if name == "*" and scale_of(left) + scale_of(right) > 38:
            continue
        a, b = (series(samples(each), each) for each in (left, right))
        result = apply(name, [Typed(pl.col("a"), left), Typed(pl.col("b"), right)])
        # Except in a product, both operands are first brought to the result's scale.
        common = DecimalType(38, scale_of(result.type))
        operands = (
            samples(each) if name == "*" else [fitted(v, common) for v in samples(each)] for each in (left, right)
        )
        expected = [None if x is None or y is None else OPERATIONS[name](x, y) for x, y in product(*operands)]
        assert_exact(a.to_frame("a").join(b.to_frame("b"), how="cross", maintain_order="left_right"), result, expected)
