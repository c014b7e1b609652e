"""Validating bundles that are already published, as a schedule does."""

from __future__ import annotations

from hloflow.runtime.targets.target import CPU
from hloflow.spec.errors import InputError
from hloflow.spec.options import Options
from hloflow.spec.report import Report
from hloflow.storage.bundle.reader import Bundle, is_bundle
from hloflow.storage.fs import globs
from hloflow.tasks.validate.devices import against_stored
from hloflow.tasks.validate.validator import validate_against


def find_bundles(pattern: str) -> list[str]:
    if not globs.is_glob(pattern, "."):
        return [Bundle.open(pattern).root]
    if found := list(filter(is_bundle, globs.matches(pattern, "."))):
        return found
    raise InputError(f"no bundle matches {pattern}", "Check the pattern.")


def validate_published(
    url: str, against: str | None, target: str, given: Options, executables: bool = True
) -> Report:
    """Check a bundle's files against its manifest, and then its numbers."""
    bundle = Bundle.open(url)
    bundle.verify_for_validation()
    if against:
        # To name a target is to insist that its stored executables suit this machine.
        named = None if target == CPU.name else target
        return validate_against(bundle, against, given, named, executables)
    return against_stored(bundle, target, given, executables)
