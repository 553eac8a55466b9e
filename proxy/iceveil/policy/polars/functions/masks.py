"""Functions made for masks. Each shows less, not more, of a value that it does not expect."""

import hmac
from collections.abc import Callable
from functools import partial
from itertools import product
from string import ascii_lowercase, digits

import polars as pl
import polars_hash
import pyarrow as pa
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from pyiceberg import types as t

from iceveil.policy.polars.functions import Function, anything, constant_text, date_or_timestamp, string
from iceveil.policy.polars.functions.arithmetic import date_trunc
from iceveil.policy.polars.typed import BYTES, INTEGERS, STRING, Typed, derive, dtype, make_struct, type_name
from iceveil.policy.tree import PolicyError

# The time goes into each match, so common runs come first and are replaced at once.
_RUNS = [(digits, 3), (digits, 2), (ascii_lowercase, 2), ([chr(i) for i in range(128) if chr(i) not in "(),.-@x"], 1)]
_PLAIN = ["".join(run) for alphabet, length in _RUNS for run in product(alphabet, repeat=length)]
_MASKED = [("n" if run.isdigit() else "x") * len(run) for run in _PLAIN]
# One address and nothing else. Whatever follows a domain could be a password.
_EMAIL = r"^[^@\s]+(@(?:[\pL\pM0-9-]+\.)+(?:[\pL\pM]{2,}|xn--[a-z0-9-]+))$"
_ROUNDS = 10
_INT_RANGE = (-(2**31), 2**31 - 1)


def _mask_alphanum(text: pl.Expr) -> pl.Expr:
    ascii_text = text.str.replace_all(r"[^\x00-\x7f]", "x")
    return ascii_text.str.replace_many(_PLAIN, _MASKED, leftmost=True)


def _shown(text: pl.Expr) -> pl.Expr:
    """Four characters, or none of a value that they would give away whole."""
    return (text.str.len_chars() > 4).cast(pl.Int64) * 4


def _show_first_4(text: Typed) -> Typed:
    cut = _shown(text.expr)
    return derive(text.expr.str.head(cut) + _mask_alphanum(text.expr.str.slice(cut)), STRING, text)


def _show_last_4(text: Typed) -> Typed:
    cut = text.expr.str.len_chars() - _shown(text.expr)
    return derive(_mask_alphanum(text.expr.str.head(cut)) + text.expr.str.slice(cut), STRING, text)


def _mask_email(text: Typed) -> Typed:
    domain = text.expr.str.extract(_EMAIL).fill_null("")
    return derive(pl.when(text.expr.is_not_null()).then("****" + domain), STRING, text)


def _fixed_value(type_: t.IcebergType) -> pl.Expr:
    match type_:
        case t.StringType():
            return pl.lit("XXXXXXXX")
        case t.StructType():
            return make_struct({field.name: _fixed_value(field.field_type) for field in type_.fields})
        case t.ListType() | t.MapType():
            arrow = pl.Series(dtype=dtype(type_)).to_arrow().type
            return pl.lit(pl.Series(pa.array([[]], arrow))).first()
        case t.UnknownType():
            return pl.lit(None)
    if isinstance(type_, BYTES):
        size = len(type_) if isinstance(type_, t.FixedType) else 16 if isinstance(type_, t.UUIDType) else 0
        return pl.lit(bytes(size))
    return pl.lit(0, pl.Int64).cast(dtype(type_))


def _mask_to_fixed_value(value: Typed) -> Typed:
    return Typed(_fixed_value(value.type), value.type, adds_nulls=isinstance(value.type, t.UnknownType))


def _hash(value: Typed, key: str | None = None) -> Typed:
    """SHA-256, or with a key its HMAC, in the value's own type."""
    if not isinstance(value.type, (t.StringType, t.BinaryType, *INTEGERS)):
        raise PolicyError(f"a string, an integer or binary can be hashed, but not {type_name(value.type)}")
    is_integer = isinstance(value.type, INTEGERS)
    data = polars_hash.BytesNameSpace(value.expr).to_le() if is_integer else value.expr
    hashes = polars_hash.CryptographicHashingNameSpace(data)
    digest = hashes.sha2_256() if key is None else hashes.hmac_sha256(key=key)
    if is_integer:
        width = 8 if isinstance(value.type, t.IntegerType) else 16
        digest = digest.str.head(width).str.decode("hex").bin.reinterpret(dtype=dtype(value.type))
    elif isinstance(value.type, t.BinaryType):
        digest = digest.str.decode("hex")
    return derive(digest, value.type, value)


def _needs_key(*_: object) -> Typed:
    raise PolicyError("it needs hash_key to be set in iceveil's configuration")


def _pseudonym(value: Typed, domain: str = "", *, key: str) -> Typed:
    """A keyed stand-in on which tables still join. People's extracts hold its results, so they may never change."""
    # Two steps, or keyed_hash of a chosen string would give away a domain's key.
    domain_key = hmac.digest(hmac.digest(b"pseudonym", key.encode(), "sha256"), domain.encode(), "sha256")
    return derive(_stand_in(value, domain_key), value.type, value)


def _stand_in(value: Typed, key: bytes) -> pl.Expr:
    if isinstance(value.type, INTEGERS):
        return value.expr.map_batches(partial(_permute, key), dtype(value.type), is_elementwise=True)
    if not isinstance(value.type, t.StringType | t.BinaryType | t.UUIDType):
        raise PolicyError(f"expected an integer, a string, a uuid or binary, but got {type_name(value.type)}")
    digest: pl.Expr = polars_hash.CryptographicHashingNameSpace(value.expr).hmac_sha256(key=key.hex())
    if isinstance(value.type, t.StringType):
        return digest
    return (digest.str.head(32) if isinstance(value.type, t.UUIDType) else digest).str.decode("hex")


def _permute(key: bytes, values: pl.Series) -> pl.Series:
    """Permute the values that fit an int among themselves, and all other longs among themselves."""
    result = values.cast(pl.Int64).rechunk().clone()
    fits = result.is_between(*_INT_RANGE)
    small, large = fits.arg_true(), (~fits).arg_true()
    if len(small):
        unsigned = (result.gather(small) - _INT_RANGE[0]).cast(pl.UInt64)
        result.scatter(small, _feistel(key, unsigned, 32).cast(pl.Int64) + _INT_RANGE[0])
    # Cycle walking: a long that lands among the ints goes through again.
    while len(large):
        moved = _feistel(key, result.gather(large).reinterpret(signed=False), 64).reinterpret(signed=True)
        result.scatter(large, moved)
        large = large.filter(moved.is_between(*_INT_RANGE))
    return result.cast(values.dtype)


def _feistel(key: bytes, values: pl.Series, bits: int) -> pl.Series:
    """A balanced Feistel network on unsigned numbers of so many bits, with an AES key for each round."""
    size = 1 << bits // 2
    left, right = values // size, values % size
    for round_ in range(_ROUNDS):
        left, right = right, left ^ (_encrypt(hmac.digest(key, bytes([bits, round_]), "sha256"), right) % size)
    return left * size + right


def _encrypt(key: bytes, numbers: pl.Series) -> pl.Series:
    """The low 64 bits of the AES block of each number, both little-endian."""
    blocks = numbers.to_arrow().cast(pa.decimal128(38, 0)).buffers()[1].slice(0, 16 * len(numbers))
    encrypted = Cipher(algorithms.AES(key), modes.ECB()).encryptor().update(memoryview(blocks).cast("B"))
    return pl.Series(pa.Array.from_buffers(pa.uint64(), 2 * len(numbers), [None, pa.py_buffer(encrypted)]))[::2]


FUNCTIONS = {
    "mask_alphanum": Function(lambda text: derive(_mask_alphanum(text.expr), STRING, text), (string,)),
    "show_first_4": Function(_show_first_4, (string,)),
    "show_last_4": Function(_show_last_4, (string,)),
    "mask_email": Function(_mask_email, (string,)),
    "mask_to_fixed_value": Function(_mask_to_fixed_value, (anything,), strict=False),
    "truncate_to_year": Function(partial(date_trunc, "year"), (date_or_timestamp,)),
    "truncate_to_month": Function(partial(date_trunc, "month"), (date_or_timestamp,)),
    "sha256": Function(_hash, (anything,)),
    "keyed_hash": Function(_needs_key, (anything,)),
    "pseudonym": Function(_needs_key, (anything, constant_text), optional=1),
}
KEYED: dict[str, Callable[..., Typed]] = {"keyed_hash": _hash, "pseudonym": _pseudonym}
"""How to compile the functions that need `hash_key`, given it as `key`."""
