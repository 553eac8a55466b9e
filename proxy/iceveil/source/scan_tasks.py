"""Describes source files as REST scan tasks, for exempt callers of a catalog that cannot plan."""

import math
from collections.abc import Sequence
from datetime import date, datetime, timedelta
from typing import Any
from uuid import UUID

from pyiceberg.manifest import DataFileContent
from pyiceberg.types import DecimalType, IcebergType

from iceveil.source.errors import Unreadable
from iceveil.source.files import SourceFile
from iceveil.source.partitions import Value
from iceveil.source.schemas import scaled

_EPOCH = datetime.combine(date(1970, 1, 1), datetime.min.time())


def rest_scan_tasks(files: Sequence[SourceFile]) -> dict[str, Any]:
    """The `file-scan-tasks` and `delete-files` of a plan. Never for a restricted caller: it names source files."""
    references: dict[SourceFile, int] = {}
    tasks = []
    for file in files:
        optional = {"split-offsets": list(file.split_offsets) or None, "first-row-id": file.first_row_id}
        task: dict[str, Any] = {"data-file": _content_file(file, "data", optional)}
        if file.deletes:
            task["delete-file-references"] = [references.setdefault(d, len(references)) for d in file.deletes]
        tasks.append(task)
    return {"file-scan-tasks": tasks, "delete-files": list(map(_delete_file, references))}


def _delete_file(file: SourceFile) -> dict[str, Any]:
    if file.content == DataFileContent.EQUALITY_DELETES:
        return _content_file(file, "equality-deletes", {"equality-ids": list(file.equality_ids)})
    optional = {
        "referenced-data-file": file.referenced_data_file,
        "content-offset": file.content_offset,
        "content-size-in-bytes": file.content_size,
    }
    return _content_file(file, "position-deletes", optional)


def _content_file(file: SourceFile, content: str, optional: dict[str, Any]) -> dict[str, Any]:
    return {
        "content": content,
        "file-path": file.path,
        "file-format": file.format.name.lower(),
        "spec-id": file.spec_id,
        "partition": [json_value(value, f.result_type) for value, f in zip(file.partition, file.spec, strict=True)],
        "file-size-in-bytes": file.size,
        "record-count": file.record_count,
        **{name: value for name, value in optional.items() if value is not None},
    }


def json_value(value: Value, kind: IcebergType | None) -> Any:
    """Iceberg's JSON form of a single value."""
    if isinstance(value, bytes):
        return str(UUID(bytes=value)) if str(kind) == "uuid" else value.hex().upper()
    if isinstance(value, float) and not math.isfinite(value):
        raise Unreadable("a scan plan cannot carry a partition value that is NaN or infinite")
    if isinstance(value, int) and isinstance(kind, DecimalType):
        return format(scaled(value, kind.scale), "f")
    if isinstance(value, int) and str(kind).startswith(("date", "time")):
        try:
            return _json_time(value, str(kind))
        except OverflowError:
            raise Unreadable("a scan plan cannot carry a partition value outside the years 1 to 9999") from None
    return value


def _json_time(value: int, kind: str) -> str:
    if kind == "date":
        return (_EPOCH + timedelta(days=value)).date().isoformat()
    digits = 9 if kind.endswith("_ns") else 6
    seconds, fraction = divmod(value, 10**digits)
    moment = _EPOCH + timedelta(seconds=seconds)
    text = moment.time().isoformat() if kind == "time" else moment.isoformat()
    return f"{text}.{fraction:0{digits}}" + ("+00:00" if "tz" in kind else "")
