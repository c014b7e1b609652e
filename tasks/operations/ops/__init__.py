"""Ops: each distinct op of a function, compiled alone, for people who bring up a back end."""
