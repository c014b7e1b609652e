"""What validation found, and what a conversion did."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from hloflow.spec.manifest import Quality, Validation
from hloflow.spec.series import Promotion
from hloflow.spec.signature import Record, optional

Check = Literal["logic", "shipped", "chain", "expected", "wiring"]


class Measure(Record):
    """How far one array is from its reference."""

    error: float
    bound: float
    metric: str
    """What `error` and `bound` measure, in words."""
    max_abs: float = 0.0
    """The largest difference of one element: the smallest `--atol` that passes."""
    problem: str | None = None
    """A difference that fails at any tolerance, such as NaN in other places."""

    @property
    def passed(self) -> bool:
        return self.problem is None and self.error <= self.bound

    @property
    def share(self) -> float:
        """The error as a share of its bound; 0 for an exact comparison."""
        return self.error / self.bound if self.bound else 0.0

    @property
    def severity(self) -> tuple[bool, float, float]:
        """Where nothing is allowed, every share is 0, and the errors themselves decide."""
        return not self.passed, self.share, self.error

    @property
    def fault(self) -> str:
        """Why it failed, in words that follow the array's name."""
        how_far = f"is off by {self.error:.3g} where {self.bound:.3g} is allowed ({self.metric})"
        return self.problem or how_far


class Comparison(Measure):
    check: Check
    target: str | None = None
    """The device that ran the bundle."""
    function: str
    case: str
    stage: str
    value: str


class Agreement(Record):
    """A language model's next-token distributions against the f32 reference's."""

    case: str
    kl: float
    """Mean KL divergence, in nats."""
    top1: float
    framework_kl: float
    framework_top1: float
    """The same two for the source framework itself, at the shipped precision."""


class Report(Record):
    status: Literal["passed", "failed"]
    target: str
    reference: str
    executables_run: tuple[str, ...]
    """The stored executables that ran. Other programs were compiled for the check."""
    executables_passed_over: dict[str, str] = Field(default_factory=dict)
    """By path, why each stored executable of the target didn't run."""
    comparisons: tuple[Comparison, ...]
    agreement: tuple[Agreement, ...] = ()
    weights_compared: int = 0
    differing_weights: tuple[str, ...] = ()
    first_failure: str | None = None
    """The weight at fault if there is one, and otherwise the first layer that differs."""
    layer: str | None = None
    weight: str | None = None
    passing_atol: float | None = None
    """The smallest `--atol` with which this failure would pass, where one would."""
    reproducer: str | None = None
    quality: Quality | None = optional()
    """From `validate --against`."""

    @property
    def worst_share(self) -> float:
        """The largest error, as a share of its bound."""
        return max((c.share for c in self.comparisons), default=0.0)

    @property
    def worst(self) -> Comparison | None:
        """The comparison that failed by most, or came nearest to failing."""
        return max(self.comparisons, key=lambda c: c.severity, default=None)


class ServedText(Record):
    """A server's log-probabilities for one stored text, against the source's in f32."""

    name: str
    positions: tuple[int, ...]
    """Those whose next token was compared. The first is 0."""
    values: int
    error: float
    """The root mean square of the differences, in nats."""
    bound: float
    framework_error: float
    """The same for the source's framework, at the shipped precision."""

    @property
    def compared(self) -> str:
        first, last = self.positions[0], self.positions[-1]
        where = f"{len(self.positions)} positions from {first} to {last}"
        return f"{self.values} log-probabilities at {where}"


class ServedReport(Record):
    """From `validate --endpoint`."""

    status: Literal["passed", "failed"]
    endpoint: str
    model: str
    texts: tuple[ServedText, ...]
    notes: tuple[str, ...]


class Summary(Record):
    """What `convert` returns."""

    dest: str
    up_to_date: bool
    """DEST already held this job's bundle, so nothing was done."""
    stages: int
    programs: int
    weights: int
    weight_bytes: int
    store: str
    context_length: int | None = None
    """For a language model that generates, the most tokens that its cache holds."""
    validation: Validation
    worst_share: float | None = None
    """The largest validation error, as a share of its bound."""
    compiled: int = 0
    bytes_streamed: int = 0
    seconds: dict[str, float] = Field(default_factory=dict)
    """The time that each step took. Steps overlap."""
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    step: int | None = None
    labels: dict[str, str] = Field(default_factory=dict)
    quality: Quality | None = None
    promotions: tuple[Promotion, ...] = ()
    pruned: tuple[str, ...] = ()
    """The bundles that `keep` deleted."""
