"""The commands. Each parses its arguments, calls the code that does the work, and prints."""
