"""The command line: parse arguments, show progress and results. Commands import their work late."""
