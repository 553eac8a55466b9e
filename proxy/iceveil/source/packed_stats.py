"""A file's column statistics in a fifth of the room that objects take, so that wide tables fit in the cache."""

import marshal
from array import array
from functools import lru_cache
from itertools import accumulate

from iceveil.api import Json
from iceveil.source.files import ColumnStats

_MAPS = ("null_value_counts", "nan_value_counts", "lower_bounds", "upper_bounds")


class PackedStats:
    __slots__ = ("_data", "_offsets", "_positions")

    def __init__(self, data_file: Json) -> None:
        nulls, nans, lower, upper = ({p["key"]: p["value"] for p in data_file.get(name) or ()} for name in _MAPS)
        ids = tuple(nulls | lower)
        parts = [marshal.dumps((nulls.get(key), nans.get(key), lower.get(key), upper.get(key))) for key in ids]
        self._positions = _positions(ids)
        self._offsets = array("I", accumulate(map(len, parts), initial=0))
        self._data = b"".join(parts)

    @property
    def nbytes(self) -> int:
        """Roughly the room that they take."""
        return 200 + len(self._data) + 4 * len(self._offsets)

    def get(self, field_id: int) -> ColumnStats | None:
        """One column's statistics, if the manifest has any."""
        if (at := self._positions.get(field_id)) is None:
            return None
        return ColumnStats(*marshal.loads(self._data[self._offsets[at] : self._offsets[at + 1]]))


@lru_cache(maxsize=256)
def _positions(field_ids: tuple[int, ...]) -> dict[int, int]:
    """Shared by the files that have the same columns."""
    return {field_id: at for at, field_id in enumerate(field_ids)}
