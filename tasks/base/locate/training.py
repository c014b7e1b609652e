"""The training step at which a source was saved."""

from __future__ import annotations

import json
from contextlib import suppress

from hloflow.spec.options import Options
from hloflow.spec.series import step_in
from hloflow.spec.text_files import MOST_SAVED_BYTES
from hloflow.storage.bundle.reader import Bundle, is_bundle
from hloflow.storage.fs import files


def step_of(source: str, options: Options, dest: str) -> int | None:
    """From the option, or else the trainer's record, or else the names of the folders."""
    weights, name = options.checkpoint or source, dest.rpartition("/")[2]
    if files.scheme(weights) == "hf":
        told = [step_in(name)]
    elif is_bundle(weights):
        run = Bundle.open(weights).manifest.run
        told = [step_in(name), run.step if run else step_in(weights.rpartition("/")[2])]
    else:
        own = weights.split("/")[: -3 if files.stat(weights) else -2 : -1]
        told = [_trainers_step(weights), *map(step_in, [*own, name])]
    return next((step for step in (options.step, *told) if step is not None), None)


def _trainers_step(folder: str) -> int | None:
    file = files.stat(files.join(folder, "trainer_state.json"))
    if not file or file.size > MOST_SAVED_BYTES:
        return None
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        state = json.loads(files.fetch(file.url) or b"")
        step = state["global_step"]
        return step if type(step) is int and 0 <= step < 10**15 else None
    return None
