"""Splitting a program over devices."""
