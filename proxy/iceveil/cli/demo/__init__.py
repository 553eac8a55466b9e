"""`iceveil demo`, with its embedded catalog, its servers and its made-up company."""
