"""Convert a tiny model of every architecture in transformers, and write docs/architectures.md.

    python -m scripts.architectures [MODEL_TYPE ...] [--only causal|encoders] [--jobs N]

With model types, only their rows are renewed. With --seq-len or --dtype, results are only printed.
"""

from __future__ import annotations

import argparse
import multiprocessing
import sys
from pathlib import Path

from transformers.models.auto import modeling_auto

from scripts.architectures import table
from scripts.architectures.trial import try_quietly

_PAGE = Path(__file__).resolve().parents[2] / "docs" / "architectures.md"
_SEQ_LEN, _BATCH, _MODELS_A_PROCESS = 48, 2, 25


def _classes(kind: str) -> dict[str, str]:
    names = getattr(modeling_auto, f"MODEL_{'FOR_' if kind else ''}{kind}MAPPING_NAMES")
    return {key: name if isinstance(name, str) else name[0] for key, name in names.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", metavar="MODEL_TYPE")
    parser.add_argument("--only", choices=("causal", "encoders"))
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--seq-len", type=int, default=_SEQ_LEN)
    parser.add_argument("--dtype", choices=("bf16", "f16"))
    asked = parser.parse_args()
    decoders, masked = _classes("CAUSAL_LM_"), _classes("MASKED_LM_")
    if unknown := set(asked.types) - {*decoders, *masked}:
        parser.error(f"transformers has no such language model: {', '.join(sorted(unknown))}")

    as_decoders = masked.keys() - _classes("SEQ_TO_SEQ_CAUSAL_LM_").keys()
    work = {(name, True): [own] for name, own in decoders.items() if asked.only != "encoders"}
    for name in masked if asked.only != "causal" else ():
        work[name, False] = [_classes(head).get(name, "") for head in table.HEADS]
    work = {key: work[key] for key in sorted(work) if key[0] in (asked.types or key)}
    distinct = dict.fromkeys((own, key[1]) for key in work for own in work[key] if own)
    options = {"seq_len": asked.seq_len, "batch": _BATCH, "dtype": asked.dtype}
    found, failed = {}, False
    context = multiprocessing.get_context("spawn")
    with context.Pool(asked.jobs, maxtasksperchild=_MODELS_A_PROCESS) as pool:
        outcomes = pool.imap(try_quietly, [(own, options | {"causal": c}) for own, c in distinct])
        for (name, causal), classes in work.items():
            for own in classes:
                if own and (own, causal) not in found:
                    found[own, causal] = next(outcomes)
            each = [found.get((own, causal), ("", "", "")) for own in classes]
            reasons = " ".join(dict.fromkeys(reason for *_, reason in each if reason))
            row = list(each[0]) if causal else [*(result for result, *_ in each), reasons]
            print(name, *row, sep=" | ", flush=True)
            failed |= table.FAILS in row
            if asked.seq_len == _SEQ_LEN and not asked.dtype:
                rows = table.read(_PAGE)
                rows[not causal][name] = row
                table.write(_PAGE, *rows, as_decoders)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
