"""Governance for an existing Apache Iceberg REST catalog."""
