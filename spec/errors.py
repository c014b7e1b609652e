"""Errors that are the user's to fix. Any other exception is a bug of ours (exit 1)."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from typing import Any, ClassVar

from hloflow.spec.credentials import redact


class HloflowError(Exception):
    """A failure with a known cause. The first line says what and where; the rest, what to do."""

    exit_code: ClassVar[int] = 1

    def __init__(self, *lines: str, **details: Any) -> None:
        super().__init__(redact("\n  ".join(line for line in lines if line)))
        self.details = details
        """Fields added to the command's `--json` output."""


class InputError(HloflowError):
    """Bad usage, or a source or file that we can't use."""

    exit_code = 2


class StorageError(HloflowError):
    """A file or object store failed. Finished work is kept, so the same command resumes."""

    exit_code = 2


class TransientStorageError(StorageError):
    """An object store's failure that a retry of the task may get past."""


class ValidationError(HloflowError):
    """The numbers differ from the reference."""

    exit_code = 3


class IntegrityError(HloflowError):
    """A file of a bundle is missing or isn't what the manifest recorded."""

    exit_code = 3


class DoesNotFitError(HloflowError):
    """The job needs more memory, disk or device memory than there is."""

    exit_code = 4


class OverfullError(DoesNotFitError):
    """One stage is too large for a device, so another layout may do."""


def first_line(error: BaseException) -> str:
    """What went wrong, without the advice or the details that follow."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def did_you_mean(word: str, known: Iterable[str], cutoff: float = 0.5) -> str:
    """A sentence that offers the nearest known word, or "" when none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=cutoff)
    return f"Did you mean {nearest[0]}?" if nearest else ""


def some(names: Iterable[str], most: int = 5) -> str:
    """The first few names, and how many were left out."""
    listed = list(names)
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest


def missing_extra(extra: str, purpose: str) -> InputError:
    """The error for a dependency that comes with one of our extras."""
    return InputError(
        f"{purpose} needs hloflow's '{extra}' extra, which isn't installed",
        f'Install it with: pip install "hloflow[{extra}]"',
        f'(in a clone: pip install ".[{extra}]")',
    )
