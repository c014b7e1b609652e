"""`validate --endpoint`: a server's log-probabilities, against what the bundle's source gave."""

from __future__ import annotations

import functools
import io
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from hloflow.runtime.check.chain import stored_cases
from hloflow.runtime.check.server import RefusedError, Server, Token
from hloflow.runtime.check.tolerance import NOISE_FACTOR, as_rows, log_softmax
from hloflow.spec.dtypes import Array
from hloflow.spec.errors import InputError, ValidationError, first_line, missing_extra
from hloflow.spec.generation import IDS, LOGITS, MASK, SHORT_CASE, TOKENIZER, predicts_text
from hloflow.spec.manifest import LONG_TEXT
from hloflow.spec.report import ServedReport, ServedText
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.formats.tensor_files import decode_npz

_WAYS = ((20, True), (20, False), (5, False), (1, False))
"""How many tokens to ask for, and whether by id. Servers have limits, and may refuse extensions."""

_FEWEST_VALUES, _FEWEST_POSITIONS = 12, 4
_HALF_STEP = 2.0**-10
"""Engines keep keys and values in 16 bits even for an f32 model, so no less error is expected."""


@dataclass(frozen=True)
class _Text:
    """Stored token ids, and the source's logits after some of them."""

    name: str
    ids: list[int]
    positions: list[int]
    truth: Array
    native: Array | None


def validate_served(bundle: Bundle, url: str, model: str | None) -> ServedReport:
    """Raises `ValidationError` for another model, and `InputError` if it can't be told."""
    texts, quality = list(_texts(bundle)), bundle.manifest.quality
    if not texts:
        raise InputError(
            f"{bundle.root} has no reference values for a text through the whole model",
            "Convert its source to a new DEST with --thorough.",
        )
    divergence = (quality.mean_kl or 0) if quality and bundle.manifest.packed else 0
    server, notes, found = Server(url, model), list[str](), list[ServedText]()
    asking = _Asking(server, functools.cache(functools.partial(_ids_by_text, bundle)))
    for text in texts:
        given, why = asking.values(text)
        if len(given) >= _FEWEST_VALUES and len({row for row, _ in given}) >= _FEWEST_POSITIONS:
            found.append(_compared(text, given, divergence))
        elif found:
            notes.append(f"The {text.name} text wasn't compared: {why}.")
        else:
            raise InputError(
                f"{server.url} gives too little to judge: {len(given)} log-probabilities of known "
                f"tokens, and it takes {_FEWEST_VALUES}, at {_FEWEST_POSITIONS} positions",
                f"The cause: {why}.",
                "It must take token ids as the prompt of /completions, and return logprobs.",
            )
    last = max(each.positions[-1] for each in found)
    if last + 1 < (bundle.manifest.context_length or math.inf):
        stored = bool(bundle.manifest.job.options.get("whole_length"))
        notes.append(
            f"Nothing after position {last} was compared, so a RoPE scaling or a window that "
            "matters only later wasn't checked."
            + " A bundle converted with --whole-length reaches its whole context."
            * (not stored)
        )
    failed = [each for each in found if not each.error <= each.bound]
    report = ServedReport(
        status="failed" if failed else "passed",
        endpoint=server.url,
        model=server.model,
        texts=tuple(found),
        notes=tuple(notes),
    )
    if failed:
        raise ValidationError(
            f"{server.url} doesn't serve the model of {bundle.root}: on the {failed[0].name} text, "
            f"its log-probabilities are {failed[0].error:.3g} from the source's, and the bound is "
            f"{failed[0].bound:.3g}",
            f"Compared: {failed[0].compared}.",
            "Check the server's weights and their type, its RoPE settings and its adapters.",
            **report.model_dump(mode="json"),
        )
    return report


def _texts(bundle: Bundle) -> Iterator[_Text]:
    """The stored cases that an engine can run: with every layer, no mask and no seeded cache."""
    if not predicts_text(bundle.manifest.functions, bundle.asset):
        raise InputError(
            f"{bundle.root} isn't a causal language model, and only those have log-probabilities",
            "Validate it without --endpoint.",
        )
    for case, inputs, values in stored_cases(bundle):
        if case.left_out or LOGITS not in values.truth or IDS not in inputs:
            continue
        plain = inputs.keys() <= {IDS, MASK} and (MASK not in inputs or inputs[MASK].all())
        if plain or case.name == SHORT_CASE:
            ids, truth, native = inputs[IDS][0], values.truth[LOGITS], values.native.get(LOGITS)
            rows = values.rows.get(LOGITS, np.arange(len(as_rows(truth))))
            own = np.flatnonzero(rows < len(ids))  # Those of the batch's first text.
            native = None if native is None else as_rows(native)[own]
            yield _Text(case.name, ids.tolist(), rows[own].tolist(), as_rows(truth)[own], native)
    if LONG_TEXT in bundle.manifest.files:
        held = decode_npz(io.BytesIO(bundle.read(LONG_TEXT)), LONG_TEXT)
        listed = held[IDS].tolist(), held["rows"].tolist()
        yield _Text("long", *listed, held["truth"], held.get("native"))


class _Asking:
    """Finds a form of request that the server takes, and keeps to it."""

    def __init__(self, server: Server, by_text: Callable[[], Mapping[str, int]]) -> None:
        self._server, self._by_text, self._ways = server, by_text, list(_WAYS)
        self._settled = False

    def values(self, text: _Text) -> tuple[dict[tuple[int, int], float], str]:
        """By the row of the text's logits and the token; and why there may be too few."""
        given, why = dict[tuple[int, int], float](), "it returns none, or doesn't name their tokens"
        try:
            for row, position in enumerate(text.positions):
                named = self._likeliest(text.ids[: position + 1]).items()
                ids = ((t if isinstance(t, int) else self._by_text().get(t), v) for t, v in named)
                given |= {(row, token): value for token, value in ids if token is not None}
        except RefusedError as error:
            why = first_line(error)
        if len(given) < _FEWEST_VALUES:
            try:
                echoed = self._server.of_prompt(text.ids)
            except RefusedError:
                echoed = {}
            rows = ((row, at) for row, at in enumerate(text.positions) if at in echoed)
            given |= {(row, text.ids[at + 1]): echoed[at] for row, at in rows}
        return given, why

    def _likeliest(self, prompt: list[int]) -> dict[Token, float]:
        while True:
            try:
                found, self._settled = self._server.likeliest(prompt, *self._ways[0]), True
                return found
            except RefusedError:
                if self._settled or len(self._ways) == 1:
                    raise
                del self._ways[0]


def _ids_by_text(bundle: Bundle) -> dict[str, int]:
    """Each text that just one token may be shown as. Servers differ on a word's first space."""
    if not (saved := bundle.asset(TOKENIZER)):
        return {}
    try:
        from tokenizers import Tokenizer
    except ModuleNotFoundError:
        raise missing_extra("generate", "Checking a server that names tokens by text") from None
    tokenizer, owners = Tokenizer.from_str(saved.decode()), defaultdict(set)
    pieces = tokenizer.get_vocab()
    alone = tokenizer.decode_batch([[token] for token in pieces.values()], False)
    for (piece, token), text in zip(pieces.items(), alone, strict=True):
        for form in (piece, piece.replace("\u2581", " "), text):
            owners[form].add(token)
    return {t: own.pop() for t, own in owners.items() if len(own) == 1 and t and "\ufffd" not in t}


def _compared(text: _Text, given: Mapping[tuple[int, int], float], divergence: float) -> ServedText:
    """A divergence is about half the mean square of the differences in log-probability."""
    rows, tokens = np.array(list(given)).T
    if not 0 <= tokens.min() <= tokens.max() < text.truth.shape[1]:
        raise ValidationError(
            f"the server gives the token {tokens.max()}, and the bundle's model has only "
            f"{text.truth.shape[1]}",
            "It serves another model.",
        )
    truth = log_softmax(text.truth)[rows, tokens]
    theirs = truth if text.native is None else log_softmax(text.native)[rows, tokens]
    noise = _root_mean_square(theirs - truth)
    step = _HALF_STEP * float(np.abs(text.truth[rows, tokens].astype(np.float64)).max(initial=1))
    return ServedText(
        name=text.name,
        positions=tuple(text.positions[row] for row in np.unique(rows)),
        values=len(given),
        error=_root_mean_square(np.array(list(given.values()), np.float64).clip(-1e9, 1e9) - truth),
        bound=NOISE_FACTOR * math.hypot(max(noise, step), math.sqrt(2 * divergence)),
        framework_error=noise,
    )


def _root_mean_square(differences: Array) -> float:
    return math.sqrt(np.mean(np.square(differences)))
