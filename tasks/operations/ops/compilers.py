"""Compiling one module in a process of its own, with a time limit."""

from __future__ import annotations

import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hloflow.runtime.targets.target import CPU, Target
from hloflow.spec.errors import HloflowError, InputError
from hloflow.spec.ops import Status
from hloflow.tasks.base.process import child

_INPUT, _OUTPUT = "{input}", "{output}"
_EXAMPLE = "Write it like --compiler 'their-compiler {input} -o {output}'."
_LONGEST_DETAIL = 400
_LOG_BYTES = 1 << 16

Fields = dict[str, Any]


def guarded(
    function: Callable[..., Fields], *arguments: object, timeout: float, accelerators: bool = False
) -> Fields:
    """The fields of a `Trial` that `function` gives in a child, or those of its crash or hang."""
    if not accelerators:
        child.call(_start, doing="starting XLA")  # After a crash, this mustn't count as the op's.
    try:
        return child.call(
            function, *arguments, doing="trying it", timeout=timeout, accelerators=accelerators
        )
    except child.ChildTimeoutError:
        return {"status": "timeout", "detail": f"gave up after {timeout:g} s"}
    except HloflowError as error:
        words = "; ".join(line.strip() for line in str(error).splitlines()[:-1]) or str(error)
        return {"status": "crashed", "detail": words[:_LONGEST_DETAIL]}


def _start() -> None:
    from hloflow.runtime import xla

    xla.devices_of(CPU)


def brief(error: Exception) -> str:
    return (str(error).strip().splitlines() or [""])[0][:_LONGEST_DETAIL]


@dataclass(frozen=True)
class Xla:
    target: Target
    timeout: float
    most_at_once: int = 1
    """A second child takes longer to start than most functions' ops take to compile."""

    @property
    def name(self) -> str:
        return f"XLA for {self.target.name}"

    def compile(self, module: str) -> tuple[Status, str]:
        found = guarded(_compile, module, self.target, timeout=self.timeout)
        return found.get("status", "ok"), found.get("detail", "")

    def stop(self) -> None:
        """Children end with their parent."""


def _compile(module: str, target: Target) -> Fields:
    from hloflow.runtime import xla
    from hloflow.runtime.xla.compiler import compile_as_written, load_as_written

    try:
        # What the CPU loads is kept, for comparing its numbers next.
        (load_as_written if target == CPU else compile_as_written)(module.encode(), target)
    except (xla.XlaError, ValueError) as error:
        return {"status": "failed", "detail": brief(error)}
    return {}


@dataclass(frozen=True)
class Command:
    """The user's own compiler. Its words are split as a shell would, but no shell sees them."""

    words: tuple[str, ...]
    timeout: float
    most_at_once: int = sys.maxsize
    _running: set[int] = field(default_factory=set)

    @classmethod
    def parse(cls, text: str, timeout: float) -> Command:
        try:
            words = shlex.split(text)
        except ValueError as error:
            raise InputError(f"--compiler can't be split into words: {error}", _EXAMPLE) from None
        if not any(_INPUT in word for word in words[1:]):
            raise InputError(f"--compiler has no {_INPUT} for each module's path", _EXAMPLE)
        # A compiler that pip installed beside us is found even if that isn't on the PATH.
        beside = os.path.dirname(sys.executable)
        program = shutil.which(words[0]) or shutil.which(words[0], path=beside)
        if program is None:
            raise InputError(
                f"the compiler {words[0]} isn't there, or can't be run", "Check its name and PATH."
            )
        return cls((program, *words[1:]), timeout)

    @property
    def name(self) -> str:
        return os.path.basename(self.words[0])

    def compile(self, module: str) -> tuple[Status, str]:
        """The status, and for a failure the compiler's own message."""
        with (
            tempfile.TemporaryDirectory(prefix="hloflow-") as folder,
            tempfile.TemporaryFile() as log,
        ):
            source, made = Path(folder, "op.mlir"), Path(folder, "op.out")
            source.write_text(module, encoding="utf-8")
            words = [w.replace(_INPUT, str(source)).replace(_OUTPUT, str(made)) for w in self.words]
            code = self._run(words, log)
            log.seek(0)
            said = log.read(_LOG_BYTES).decode(errors="replace").replace(f"{folder}/", "")
        if code is None:
            return "timeout", f"gave up after {self.timeout:g} s"
        lines = [line.strip() for line in said.splitlines() if line.strip()]
        cause = next((line for line in lines if "error" in line.lower()), lines[0] if lines else "")
        if code < 0:
            return "crashed", f"{signal.strsignal(-code)}. {cause[:_LONGEST_DETAIL]}".strip()
        return ("failed", cause[:_LONGEST_DETAIL] or f"exit status {code}") if code else ("ok", "")

    def _run(self, words: list[str], log: Any) -> int | None:
        """In a process group of its own, so that the time limit ends what it started too."""
        quiet = subprocess.DEVNULL
        try:
            process = subprocess.Popen(
                words, stdin=quiet, stdout=quiet, stderr=log, process_group=0
            )
        except OSError as error:
            cause = f"the compiler {words[0]} can't be run: {error.strerror}"
            raise InputError(cause, "Name a program, or a script with a #! line.") from None
        self._running.add(process.pid)
        try:
            return process.wait(self.timeout)
        except subprocess.TimeoutExpired:
            _end_group(process.pid)
            process.wait()
            return None
        finally:
            self._running.discard(process.pid)

    def stop(self) -> None:
        """End whatever is still compiling."""
        for group in list(self._running):
            _end_group(group)


def _end_group(group: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)
