"""Signed tokens and the keys that check them, for the `jwt` and `workload` plugins."""
