"""The tolerance rule. `docs/validation.md` states it, and `docs/benchmarks.md` its margins."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array
from hloflow.spec.manifest import Manifest
from hloflow.spec.report import Agreement, Measure

LOGIC_BOUND = 1e-4
"""For one stage in f32: about the geometric middle of honest error and the faintest fault."""

NOISE_FACTOR = 3.0
"""How many times the framework's own half-precision error ours may be."""

_BLOCK_ELEMENTS = 1 << 20
_LOST = 0.25
_IMPOSSIBLE = -1e30
"""For a logit of minus infinity, with which a model rules a token out."""
_USE_BF16 = "Convert it with --dtype bf16, which has the range of f32"


def as_rows(array: Array) -> Array:
    """One row a token: the last dimension is a row."""
    width = array.shape[-1] if array.ndim else 1
    return array.reshape(array.size // max(width, 1), max(width, 1))


def _exact(array: Array) -> Array:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


@dataclass(frozen=True)
class _Distance:
    relative: Array
    """Each row's L2 error over its norm, or over the median norm if that is larger."""
    max_abs: float

    @property
    def worst(self) -> float:
        return float(self.relative.max(initial=0))

    @property
    def median(self) -> float:
        return float(np.median(self.relative)) if self.relative.size else 0.0


def _distance(ours: Array, theirs: Array) -> _Distance:
    """Over the places where both are finite."""
    errors, norms, max_abs = np.zeros(len(ours)), np.zeros(len(ours)), 0.0
    step = max(_BLOCK_ELEMENTS // ours.shape[1], 1)
    for start in range(0, len(ours), step):
        block = slice(start, start + step)
        a, b = _exact(ours[block]), _exact(theirs[block])
        if not (finite := np.isfinite(a) & np.isfinite(b)).all():
            a, b = np.where(finite, a, 0), np.where(finite, b, 0)
        difference = np.abs(a - b)
        errors[block], norms[block] = _norms(difference), _norms(np.abs(b))
        max_abs = max(max_abs, float(difference.max()))
    # A row that cancels to nearly nothing still carries the rounding error of a typical one.
    scale = np.maximum(norms, np.median(norms) if len(norms) else 0)
    with np.errstate(all="ignore"):
        relative = np.where(errors == 0, 0, errors / np.where(scale > 0, scale, errors))
    return _Distance(np.nan_to_num(relative, nan=1.0, posinf=1e300), max_abs)


def _norms(magnitudes: Array) -> Array:
    largest = magnitudes.max(axis=1, keepdims=True)
    scaled = magnitudes / np.where(largest > 0, largest, 1)  # Squares could overflow.
    norms: Array = np.sqrt(np.einsum("ij,ij->i", scaled, scaled)) * largest[:, 0]
    return norms


def _misplaced(ours: Array, references: list[Array]) -> str | None:
    """What must match exactly: shapes, integers, booleans, and where NaN and infinity are."""
    if any(reference.shape != ours.shape for reference in references):
        return "has another shape than the reference"
    if not dtypes.named(ours.dtype.name).inexact:
        wrong = np.logical_and.reduce([ours != reference for reference in references])
        return f"differs in {wrong.sum()} of {ours.size} exact elements" if wrong.any() else None
    if all(np.isfinite(array).all() for array in (ours, *references)):
        return None
    a, wrong = _exact(ours), np.ones(ours.shape, bool)
    for b in map(_exact, references):
        same = (np.isfinite(a) & np.isfinite(b)) | (np.isnan(a) & np.isnan(b)) | (a == b)
        wrong &= ~same
    return f"has NaN or infinity out of place in {wrong.sum()} elements" if wrong.any() else None


@dataclass(frozen=True)
class Rule:
    """Compares arrays of rows."""

    precision: str | None
    """The half-precision type that the shipped programs compute in, if any."""
    rtol: float | None = None
    atol: float | None = None
    finite: bool = False
    """Whether the model is a trained network, which must give numbers wherever it does in f32.

    An export computes in the types that its author chose, and may mean its NaN and infinities.
    """
    rounds_products: bool = False
    """Whether an f32 bundle runs on a device that rounds operands, as `native` values then do."""

    @property
    def overridden(self) -> bool:
        return self.rtol is not None or self.atol is not None

    @property
    def epsilon(self) -> float:
        import ml_dtypes  # It takes half a second, which a job that is up to date needn't spend.

        return float(ml_dtypes.finfo(dtypes.named(self.precision or "float32").numpy).eps)

    def logic(self, ours: Array, truth: Array, stages: int = 1) -> Measure:
        """Both sides in f32. Errors add up along a chain, so the bound does too."""
        if settled := self._settled(ours, [truth]):
            return settled
        distance = _distance(ours, truth)
        metric = "worst token's relative error"
        bound = LOGIC_BOUND * stages
        return Measure(error=distance.worst, bound=bound, metric=metric, max_abs=distance.max_abs)

    def shipped(
        self,
        ours: Array,
        truth: Array | None,
        native: Array | None,
        stages: int = 1,
        unlucky: Array | None = None,
    ) -> Measure:
        """Ours against the f32 `truth`, allowed a multiple of the framework's own `native` error.

        A program that can't be widened has no truth, and is held to one rounding step a stage.
        For an output of a few numbers, `unlucky` is what the framework might as well have given.
        """
        references = [array for array in (truth, native) if array is not None]
        if self.precision is None and not (self.rounds_products and len(references) == 2):
            return self.logic(ours, references[0], stages)
        if settled := self._settled(ours, references):
            return settled
        distance = _distance(ours, references[0])
        bound, problem = self.epsilon * stages, None
        if len(references) == 2:
            samples = (sample for sample in (native, unlucky) if sample is not None)
            noise = max(_distance(sample, references[0]).median for sample in samples)
            least = self.epsilon if self.precision else LOGIC_BOUND * stages
            bound = max(NOISE_FACTOR * noise, least)
            # An overflow inside a norm or a softmax gives finite rubbish, in the framework too.
            lost = unlucky is None and min(noise, distance.median) > _LOST
            if lost and self.finite and self.precision == "float16":
                problem = f"is lost in float16, in the source's framework too. {_USE_BF16}"
        return Measure(
            error=distance.median,
            bound=bound,
            metric="median token's relative error",
            max_abs=distance.max_abs,
            problem=problem,
        )

    def for_few_tokens(self, measure: Measure, truth: Array, native: Array) -> Measure:
        """A few tokens' median may be any one's error, so the framework's worst token counts."""
        if self.overridden or measure.problem:
            return measure
        noise = _distance(as_rows(native), as_rows(truth)).worst
        return measure.replace(bound=max(measure.bound, NOISE_FACTOR * noise))

    def expected(
        self, ours: Array, given: Array, truth: Array | None, native: Array | None, stages: int
    ) -> Measure:
        """Against the user's own outputs, which may carry as much noise as ours."""
        measure = self.logic(ours, given, stages)
        exact = self.precision is None and not self.rounds_products
        if exact or self.overridden or measure.problem or not measure.bound:
            return measure
        known = truth is not None and native is not None and truth.shape == native.shape
        noise = _distance(native, truth).worst if known else 0  # type: ignore[arg-type]
        least = 2 * self.epsilon if self.precision else measure.bound
        return measure.replace(bound=max(NOISE_FACTOR * noise, least))

    def divergence(
        self, ours: Array, truth: Array, native: Array | None, case: str
    ) -> tuple[Measure, Agreement]:
        """For rows of logits. KL grows as the square of an error, and so does its bound."""
        kl, top1 = _kl_and_top1(ours, truth)
        their_kl, their_top1 = _kl_and_top1(truth if native is None else native, truth)
        largest = np.max([np.abs(_exact(row)).max(initial=0) for row in truth], initial=0)
        step = max(self.epsilon, LOGIC_BOUND) * float(largest)
        bound = max(NOISE_FACTOR**2 * float(np.median(their_kl)), step**2)
        measure = Measure(error=float(np.median(kl)), bound=bound, metric="median KL divergence")
        return measure, Agreement(
            case=case,
            kl=float(kl.mean()),
            top1=top1,
            framework_kl=float(their_kl.mean()),
            framework_top1=their_top1,
        )

    def _not_finite(self, ours: Array, truth: Array) -> str | None:
        """The framework's doing the same, at the shipped precision, is no excuse."""
        if not self.finite or ours.shape != truth.shape or (finite := np.isfinite(ours)).all():
            return None
        if lost := int((~finite & np.isfinite(truth)).sum()):
            where = f"in {lost} of {ours.size} elements, where f32 gives numbers"
            half = ours.dtype.name == "float16"
            return f"overflows float16 {where}. {_USE_BF16}" if half else f"isn't finite {where}"
        return "is NaN in the source itself, even in f32" if np.isnan(truth).any() else None

    def _settled(self, ours: Array, references: list[Array]) -> Measure | None:
        """The verdict, where exactness or the user's own tolerance decides it."""
        problem = self._not_finite(ours, references[0]) or _misplaced(ours, references)
        if problem or not dtypes.named(ours.dtype.name).inexact:
            return Measure(error=0, bound=0, metric="exact", problem=problem)
        if not self.overridden:
            return None
        a, b = _exact(ours), _exact(references[0])
        finite = np.isfinite(a) & np.isfinite(b)
        difference = np.abs(a[finite] - b[finite])
        excess = difference - (self.rtol or 0) * np.abs(b[finite])
        return Measure(
            error=float(excess.max(initial=0)),
            bound=self.atol or 0,
            metric="largest difference beyond --rtol",
            max_abs=float(difference.max(initial=0)),
        )


def bundle_rule(manifest: Manifest, rtol: float | None = None, atol: float | None = None) -> Rule:
    """The rule that a bundle was made under, unless tolerances are given anew."""
    if rtol is None and atol is None:
        rtol, atol = manifest.validation.rtol, manifest.validation.atol
    finite = "assets/config.json" in manifest.files  # Only a transformers model has one.
    return Rule(manifest.validation.precision, rtol, atol, finite)


def log_softmax(logits: Array) -> Array:
    """Along the last axis, in f64."""
    with np.errstate(invalid="ignore"):
        shifted: Array = np.maximum(_exact(logits), _IMPOSSIBLE)
        shifted -= shifted.max(axis=-1, keepdims=True)
        shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted


def _kl_and_top1(logits: Array, truth: Array) -> tuple[Array, float]:
    kl, agreed = np.zeros(len(truth)), 0
    for index, rows in enumerate(zip(logits, truth, strict=True)):
        # Where NaN and infinity are has been compared already.
        q, p = (log_softmax(np.nan_to_num(_exact(row))) for row in rows)
        kl[index] = max(float(np.exp(p) @ (p - q)), 0)
        agreed += int(q.argmax() == p.argmax())
    return kl, agreed / len(truth)
