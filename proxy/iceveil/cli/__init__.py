"""The iceveil command."""
