"""Governed copies: what to build, building it, and keeping it."""
