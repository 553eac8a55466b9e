"""What goes into a build and what comes out. Both can be pickled, so a build can run in another process."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from pyiceberg.schema import Schema
from pyroaring import FrozenBitMap

from iceveil.policy import Redaction
from iceveil.source import SourceFile, Storage


@dataclass(frozen=True)
class BuildTask:
    """One source file, the rows deleted from it, the policy to apply and the columns wanted."""

    storage: Storage
    file: SourceFile
    deleted: FrozenBitMap
    redaction: Redaction
    schema: Schema
    copy_chunks: bool = True


@dataclass(frozen=True)
class FileStats:
    """Exact figures of a governed file, by field id. A field is left out where a figure is not known."""

    record_count: int
    size: int
    split_offsets: tuple[int, ...]
    value_counts: Mapping[int, int]
    null_counts: Mapping[int, int]
    nan_counts: Mapping[int, int]
    lower_bounds: Mapping[int, bytes]
    upper_bounds: Mapping[int, bytes]
    footer_digest: str
    greatest_numbers: Mapping[int, bytes] = field(default_factory=dict)
    """For pruning alone: the upper bounds, NaN aside, of the fields that hold a NaN and so have no `upper_bounds`.

    Published as a bound, one would be Spark's answer to MAX, where the right answer is NaN.
    """
