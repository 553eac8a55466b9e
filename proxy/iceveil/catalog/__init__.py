"""The client of the upstream catalog."""
