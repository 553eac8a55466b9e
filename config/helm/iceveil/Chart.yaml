apiVersion: v2
name: iceveil
description: A replicated gateway that adds row filters, column masks and an audit trail to an Iceberg REST catalog
type: application
version: 0.1.0
appVersion: 0.1.0
