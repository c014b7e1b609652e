"""Checking a published bundle: against its source, or against another bundle."""
