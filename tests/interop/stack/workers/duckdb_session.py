"""DuckDB with its iceberg extension, loaded from packages so that nothing is downloaded."""

from importlib.resources import files

import duckdb

_connection = duckdb.connect(config={"autoinstall_known_extensions": False, "autoload_known_extensions": False})
for _name in ("httpfs", "avro", "iceberg"):
    _connection.load_extension(str(next(files(f"duckdb_extension_{_name}").rglob("*.duckdb_extension"))))
# DuckDB turns to this endpoint for any path that no secret covers.
_connection.execute("SET s3_endpoint = '127.0.0.1:9'")


def sql(statement):
    result = _connection.execute(statement)
    names = [column[0] for column in result.description]
    return [dict(zip(names, row, strict=True)) for row in result.fetchall()]
