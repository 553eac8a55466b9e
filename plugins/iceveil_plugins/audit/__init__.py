"""The audit sinks `stdout`, `file` and `iceberg`, and the command `iceveil audit`."""
