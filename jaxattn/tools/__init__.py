"""The command line, and ways to look inside."""
