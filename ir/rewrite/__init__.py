"""Passes that change how a module is written, for one compiler or check."""
