"""One case on its way through a function's stages, each of which gets the source's input for it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from hloflow.runtime.check.decode import after_gaps, cut_before, resumable, spoiled, step_inputs
from hloflow.runtime.check.late_calls import LateCall, late_calls
from hloflow.runtime.check.reference_values import real_rows
from hloflow.runtime.check.tolerance import Rule, as_rows
from hloflow.runtime.evaluate import Run
from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array, Arrays
from hloflow.spec.generation import LOGITS, MASK, cache_values, with_role
from hloflow.spec.report import Measure
from hloflow.spec.signature import TensorSpec
from hloflow.spec.wiring import StagedFunction

Functions = Mapping[str, StagedFunction]


class StageTrial(Run):
    """A call of the main function, whose values the source reports as they are."""

    def __init__(
        self,
        function: StagedFunction,
        name: str,
        case: str,
        inputs: Arrays,
        theirs: Arrays,
        wide: bool,
    ) -> None:
        super().__init__(inputs, wide)
        self.function, self.name, self.case, self.theirs = function, name, case, theirs
        self.kept = Arrays()
        """What its stages made that another trial starts from."""
        self.last_taken = Arrays()
        """The arguments of the stage that it ran last."""

    def state(self, spec: TensorSpec) -> Array:
        """An input that is too large to hold for every layer at once."""
        raise NotImplementedError

    def rows(self, array: Array) -> Array:
        real = real_rows(array, self.function.inputs, self.inputs)
        return as_rows(array) if real is None else as_rows(array)[real]

    def compare(self, taken: Arrays, made: Arrays, rule: Rule) -> Iterator[tuple[str, Measure]]:
        for name in (name for name in made if name in self.theirs):
            yield name, rule.logic(self.rows(made[name]), self.rows(self.theirs[name]))

    def wanted(self, made: Arrays) -> Arrays:
        """What a stage should have made, for a reproducer."""
        return self.theirs


class TokenTrial(StageTrial):
    """`decode` for one token of each sequence of the `whole` text, a `share` of the way along."""

    def __init__(self, functions: Functions, whole: StageTrial, share: float) -> None:
        self._whole, self._values, mask = whole, cache_values(functions), whole.inputs[MASK]
        name = with_role(functions, "decode")
        usable = resumable(mask) if functions[name].sequential else after_gaps(mask)
        real = [np.flatnonzero(row) if row.any() else np.arange(len(row)) for row in usable]
        # The last token always lies ahead, so that a step that looks ahead fails.
        places = (int(share * (len(own) - 2)) - row % 3 for row, own in enumerate(real))
        self._slots = np.array([own[max(at, 0)] for own, at in zip(real, places, strict=True)])
        theirs = {
            name: array[np.arange(len(mask)), self._slots][:, None]
            for name, array in whole.theirs.items()
            if array.shape[:2] == mask.shape
        }
        self._real, inputs = usable.any(axis=1), step_inputs(whole.inputs, self._slots)
        cuts = (self._slots, self._slots + 1) if functions[name].sequential else ()
        self.beginnings = [
            StageTrial(whole.function, whole.name, whole.case, cut, whole.theirs, wide=True)
            for cut in (cut_before(whole.inputs, slots) for slots in cuts)
        ]
        """The text up to the token, and with it, which give a sequential state."""
        super().__init__(functions[name], name, whole.case, inputs, theirs, wide=True)

    def state(self, spec: TensorSpec) -> Array:
        if not (state := self.function.carried[spec.name]).by_token:
            return self.beginnings[0].kept[self._values[spec.name]]
        return spoiled(self.wanted({})[spec.name], state, self._slots)

    def compare(self, taken: Arrays, made: Arrays, rule: Rule) -> Iterator[tuple[str, Measure]]:
        """The cache must come out as `prefill` made it: the spoiled slot written, and no other."""
        wanted, real = self.wanted(made), self._real
        for name in (name for name in made if name in wanted):
            yield name, rule.logic(as_rows(made[name][real]), as_rows(wanted[name][real]))

    def wanted(self, made: Arrays) -> Arrays:
        wanted = dict(self.theirs)
        for name, state in self.function.carried.items():
            kept = (self._whole if state.by_token else self.beginnings[1]).kept
            wanted |= {name: kept[self._values[name]]} if self._values[name] in kept else {}
        return wanted


class FewTokensTrial(StageTrial):
    """A call that holds the few tokens of a late or a short case."""

    def __init__(
        self,
        function: StagedFunction,
        name: str,
        case: str,
        call: LateCall,
        truth: Arrays,
        handed: Arrays,
    ) -> None:
        """`handed` is the state that the case's calls pass on to each other."""
        self._call, self._carried, self._handed = call, function.carried, handed
        hidden = call.hidden(truth)  # For a state of another layout, ours is used.
        self._truth = {n: truth[n] for n in truth.keys() & {*hidden, *self._carried}}
        spread = {n: self._call.spread(truth[n]) for n in hidden if n != LOGITS}
        super().__init__(function, name, case, self._call.inputs, spread, wide=True)

    def state(self, spec: TensorSpec) -> Array:
        if spec.name in self._handed:
            return self._handed.pop(spec.name)
        inexact = dtypes.named(spec.dtype).inexact
        return self._call.cache(spec, self._truth, "float32" if inexact else spec.dtype)

    def compare(self, taken: Arrays, made: Arrays, rule: Rule) -> Iterator[tuple[str, Measure]]:
        self._handed |= {n: made[n] for n in made if n in self._carried and self._call.continues}
        for name in (name for name in made if name in self._truth or name in self._carried):
            ours = self._call.ours(name, made[name])
            theirs = self._call.theirs(name, self._truth[name]) if name in self._truth else ours[:0]
            measure = rule.logic(ours, theirs)
            if name in self._carried and self._strays(name, taken[name], made[name]):
                measure = measure.replace(problem="is changed outside the slots of its tokens")
            yield name, measure

    def _strays(self, name: str, before: Array, after: Array) -> bool:
        if not self._carried[name].by_token:
            return False
        differs = self._call.by_token(name, after != before)
        changed = np.asarray(differs.any(axis=tuple(range(2, differs.ndim))))
        return bool(changed[~self._call.written(name, changed.shape[1])].any())

    def wanted(self, made: Arrays) -> Arrays:
        """The source has no values for a call's filling, so ours are used there."""
        wanted = {name: np.array(made[name]) for name in made}
        for name in wanted.keys() & self._truth.keys():
            place, theirs = (
                self._call.place_in(name, wanted[name]),
                self._call.theirs(name, self._truth[name]),
            )
            if theirs.size == (view := self._call.by_token(name, wanted[name]))[place].size:
                view[place] = theirs.reshape(view[place].shape)
        return wanted


def few_tokens_trials(
    functions: Functions, name: str, case: str, inputs: Arrays, truth: Arrays
) -> list[FewTokensTrial]:
    function, handed = functions[name], Arrays()
    calls = late_calls(function, inputs)
    return [FewTokensTrial(function, name, case, call, truth, handed) for call in calls]
