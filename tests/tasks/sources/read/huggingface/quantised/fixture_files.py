"""Where the quantised checkpoints are."""

from pathlib import Path

FIXTURES = Path(__file__).parents[5] / "fixtures" / "quantised"
