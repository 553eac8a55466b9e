"""Identifies, decides and audits. Nothing is relayed or served without its permit."""
