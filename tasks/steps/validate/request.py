"""What a worker is told for one task of a validation."""

from __future__ import annotations

import os
import pickle
import uuid
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from hloflow.runtime.check.tolerance import Rule
from hloflow.spec.options import Options
from hloflow.spec.wiring import StagedFunction
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.fs import files
from hloflow.tasks.base.model import Reference, StoredValues
from hloflow.tasks.steps.plan.coverage import Coverage
from hloflow.tasks.steps.plan.graph import Task
from hloflow.tasks.steps.validate.cases import EXAMPLE, USER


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
        """A user's inputs may be private, and the values made from them reveal them."""
        asked = self.is_draft and self.bundle.manifest.job.options.get("publish_inputs")
        return case not in (USER, EXAMPLE) or not inputs or bool(asked)


@dataclass(frozen=True)
class ValidationPlan:
    """What all the tasks share."""

    source: str
    reference: Reference | StoredValues
    rule: Rule
    options: Options
    coverage: Coverage | None
    """Of one part of the functions. None against stored values."""
    functions: Mapping[str, StagedFunction]
    """Those of every part, with their state and without their stages."""
    part: int = 0
    candidate: Candidate | None = None
    """None for the source's tasks, which start before the bundle is written."""


class PickledPlan:
    """Only a child process opens it, and only once."""

    def __init__(self, plan: ValidationPlan) -> None:
        self.name, self._data = uuid.uuid4().hex, pickle.dumps(plan)

    def open(self) -> ValidationPlan:
        plan: ValidationPlan = pickle.loads(self._data)
        return plan


@dataclass(frozen=True)
class Request:
    task: Task
    needs: tuple[Task, ...]
    label: str
    source: str
    stages: int
    """How many it covers, for the progress."""
    folder: str | None
    """For its arrays and its receipt, where the workers share one."""
    target: str = "cpu"
    last_part: bool = True

    def url(self, name: str) -> str | None:
        return self.folder and files.join(self.folder, f"{self.task}-{name}")


def make_private(folder: str) -> None:
    """Make a local folder that only this user can read, for weights or a user's inputs."""
    if not files.is_remote(folder):
        with files.explained("write", folder):
            os.makedirs(folder, 0o700, exist_ok=True)
            os.chmod(folder, 0o700)
