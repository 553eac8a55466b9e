"""The Iceberg REST API."""
