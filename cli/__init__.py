"""The command line: parse arguments, show progress and results. Each command imports lazily."""
