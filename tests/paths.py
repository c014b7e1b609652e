"""The repository's folders that tests read."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUNDLES = ROOT / "tests" / "bundles"
TUTORIAL = ROOT / "docs" / "tutorial.md"
