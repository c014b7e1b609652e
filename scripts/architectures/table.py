"""The tables of docs/architectures.md, read and written. The text above them is left as it is."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

GENERATES, CONVERTS, FAILS, UNBUILT = "generates", "converts", "fails", "not built"
HEADS = {
    "": "encoder alone",
    "MASKED_LM_": "masked words",
    "SEQUENCE_CLASSIFICATION_": "a text's class",
    "TOKEN_CLASSIFICATION_": "each token's class",
    "QUESTION_ANSWERING_": "answers",
}
"""By the part of its name that tells transformers' table of such classes from the others."""

Rows = dict[str, list[str]]
"""For each model type, the other cells of its row."""

_COUNTS, _CAUSAL, _ENCODERS = "## Counts\n", "## Causal language models\n", "## Encoders\n"


def read(page: Path) -> tuple[Rows, Rows]:
    def rows(text: str) -> Rows:
        lines = (line[1:-1].split("|") for line in text.splitlines() if line.startswith("| `"))
        return {name.strip(" `"): [cell.strip() for cell in rest] for name, *rest in lines}

    causal, _, encoders = page.read_text().partition(_CAUSAL)[2].partition(_ENCODERS)
    return rows(causal), rows(encoders)


def write(page: Path, causal: Rows, encoders: Rows, as_decoders: Collection[str]) -> None:
    """`as_decoders` are the encoders among the causal language models."""
    built = {name: row[0] for name, row in causal.items() if row[0] != UNBUILT}
    decoders = [result for name, result in built.items() if name not in as_decoders]
    heads = [cell for row in encoders.values() for cell in row[:-1] if cell not in ("", UNBUILT)]
    counts = [
        ("causal language models that transformers runs when shrunk", len(built), len(causal)),
        ("those that convert", sum(each != FAILS for each in built.values()), len(built)),
        ("those that generate, leaving out encoders", decoders.count(GENERATES), len(decoders)),
        ("encoders and their heads that convert", heads.count(CONVERTS), len(heads)),
    ]
    shares = ([what, f"{n} of {of}", f"{n / max(of, 1):.1%}"] for what, n, of in counts)
    sections = (
        (_COUNTS, _table(("", "count", "share"), shares)),
        (_CAUSAL, _table(("model type", "result", "state", "reason"), _named(causal))),
        (_ENCODERS, _table(("model type", *HEADS.values(), "reason"), _named(encoders))),
    )
    above = page.read_text().partition(_COUNTS)[0]
    page.write_text(above + "\n".join(f"{title}\n{table}" for title, table in sections))


def _named(rows: Rows) -> list[list[str]]:
    return [[f"`{name}`", *rows[name]] for name in sorted(rows)]


def _table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [
        f"| {' | '.join(cell.replace('|', '/') for cell in row)} |\n" for row in (heading, *rows)
    ]
    return "".join((lines[0], "|---" * len(heading) + "|\n", *lines[1:]))
