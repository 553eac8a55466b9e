"""The read-only web console for stewards and auditors, at /iceveil/console/."""

CONSOLE_PATH = "/iceveil/console"
