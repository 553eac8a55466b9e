"""Reads iceveil.yaml and finds the plugins that it names."""
