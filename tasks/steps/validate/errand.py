"""What a worker is told for one visit of a proof, and what it brings back."""

import os
import pickle
import uuid
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from hloflow.runtime.check.tolerance import Rule
from hloflow.spec.options import Options
from hloflow.spec.report import Agreement, Comparison
from hloflow.spec.signature import Record
from hloflow.spec.wiring import StagedFunction
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.fs import files
from hloflow.tasks.base.model import Reference, StoredValues
from hloflow.tasks.steps.dest.draft import Draft
from hloflow.tasks.steps.plan.spans import THOROUGH_BYTES, Span
from hloflow.tasks.steps.plan.wavefront import Part, Visit
from hloflow.tasks.steps.validate.cases import EXAMPLE, USER
from hloflow.tasks.steps.validate.parcels import Parcel

T = TypeVar("T")


@dataclass(frozen=True)
class Brief:
    """What holds for all of a proof."""

    reference: Reference | StoredValues
    functions: Mapping[str, StagedFunction]
    rule: Rule
    options: Options
    spans: tuple[Span, ...]
    staggered: bool

    @property
    def main(self) -> tuple[str, StagedFunction]:
        return next(iter(self.functions.items()))

    @property
    def thorough(self) -> bool:
        return sum(span.nbytes for span in self.spans) <= THOROUGH_BYTES


@dataclass(frozen=True)
class Candidate:
    """The bundle that is judged."""

    bundle: Bundle
    failure_folder: str
    is_draft: bool
    """A draft gets its reference values added; a published bundle is never changed."""
    target: str | None = None
    """Only one that the user named. By default it is the CPU."""
    executables: bool = True

    def may_store(self, case: str, inputs: Collection[object]) -> bool:
        """A user's inputs may be their customers' words, and the values made from them tell too."""
        asked = self.is_draft and self.bundle.manifest.job.options.get("publish_inputs")
        return case not in (USER, EXAMPLE) or not inputs or bool(asked)


class Sealed(Generic[T]):
    """Pickled once, and opened once in each process, however many tasks it travels with."""

    def __init__(self, value: T) -> None:
        self.name, self._data = uuid.uuid4().hex, pickle.dumps(value)

    def open(self) -> T:
        value: T = pickle.loads(self._data)
        return value


class Finished(Record):
    """What one part found. It is kept as a receipt, so that no later attempt repeats it."""

    parcels: dict[str, Parcel] = {}  # noqa: RUF012  (pydantic copies these)
    checksums: dict[str, str] = {}  # noqa: RUF012
    decoded: dict[str, str] = {}  # noqa: RUF012
    """For the `values` of each packed weight, the checksum of what our parts decode to in f32."""
    answered: tuple[str, ...] = ()
    """Each pass that the source has answers for, as `truth/CASE` or `native/CASE`."""
    irregular: tuple[int, ...] = ()
    """The spans that take a value which the source didn't report."""
    padding_fault: str | None = None
    refusal: tuple[str, dict[str, Any]] | None = None
    """The message and details of a validation error, for when no weight turns out to be NaN."""
    damage: tuple[str, dict[str, Any]] | None = None
    """The same for what rounding did, which is reported only if the bundle matches its source."""
    comparisons: tuple[Comparison, ...] = ()
    agreement: tuple[Agreement, ...] = ()
    executables: tuple[set[str], dict[str, str], dict[str, str]] = (set(), {}, {})
    """The stored ones that ran, were for other machines, and were broken."""
    cpu_seconds: float = 0
    resumed: bool = False

    def lightened(self, but: str = "") -> "Finished":
        """Without the bytes of the parcels that have a file."""
        filed = (name for name, parcel in self.parcels.items() if parcel.url and name != but)
        light = {name: self.parcels[name].replace(data=b"") for name in filed}
        return self.replace(parcels=self.parcels | light)


@dataclass(frozen=True)
class Errand:
    visit: Visit
    label: str
    source: str
    brief: Sealed[Brief]
    candidate: Sealed[Candidate] | None
    """None for the reference's visits, which start before the bundle is written."""
    folder: str | None
    """For its parcels and receipts, where the workers share one."""
    given: Mapping[Part, Finished] = field(repr=False)
    open_after: Collection[int]
    """The spans whose weights its worker will be asked about again."""
    target: str = "cpu"

    def url(self, part: Part, name: str) -> str | None:
        return self.folder and files.join(self.folder, f"{part.kind}-{part.span}-{name}")


@dataclass(frozen=True)
class Visited:
    finished: dict[Part, Finished]
    judged: Draft | None = None
    """From the verdict."""


def make_private(folder: str) -> None:
    """Make a local folder that only this user can read, for weights or a user's inputs."""
    if not files.is_remote(folder):
        with files.explained("write", folder):
            os.makedirs(folder, 0o700, exist_ok=True)
            os.chmod(folder, 0o700)
