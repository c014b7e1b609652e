"""Running a bundle's stages in order."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from typing import Any

import psutil

from hloflow.runtime import arguments, xla
from hloflow.runtime.targets import CPU, Target, find_target
from hloflow.spec.dtypes import Arrays
from hloflow.spec.errors import InputError, did_you_mean
from hloflow.spec.manifest import Manifest
from hloflow.spec.signature import TOKEN
from hloflow.spec.wiring import Operand, Stage, StagedFunction
from hloflow.storage.bundle import Bundle, Weights

logger = logging.getLogger("hloflow")

Observer = Callable[[Stage, Arrays], None]


def _pick_target(manifest: Manifest, name: str | None) -> tuple[Target, xla.Device]:
    if name is not None:
        target = find_target(name)
        if devices := xla.devices_of(target):
            return target, devices[0]
        raise InputError(
            f"this machine has no {target.name} device that JAX can see",
            "Run this on a machine that has one, or leave the target out to use the CPU.",
        )
    for target in map(find_target, manifest.targets):
        if target != CPU and (devices := xla.devices_of(target)):
            return target, devices[0]
    return CPU, xla.devices_of(CPU)[0]


class LoadedBundle:
    """A bundle on a device. Call it, with inputs by name, to run its main function."""

    def __init__(
        self,
        bundle: Bundle,
        *,
        target: str | None = None,
        executables: bool = True,
        resident: bool | None = None,
    ) -> None:
        self._bundle, self._trusted = bundle, executables
        self._target, self._device = _pick_target(bundle.manifest, target)
        self._loaded: dict[str, xla.Loaded] = {}
        self._held: dict[Operand, xla.Buffer] = {}
        self._checked: set[str] = set()
        self._warned: set[str] = set()
        self._resident = self._weights_fit() if resident is None else resident
        self.executables_loaded: set[str] = set()
        """The paths of the stored executables in use. Other programs were compiled here."""

    @property
    def target(self) -> str:
        return self._target.name

    @property
    def manifest(self) -> Manifest:
        return self._bundle.manifest

    @property
    def weights(self) -> Weights:
        """Lazy tensors by name: `weights[name][2:4]` reads only those rows."""
        return self._bundle.weights

    def __call__(self, /, **inputs: Any) -> Arrays:
        return self.run(inputs)

    def run(
        self,
        inputs: Mapping[str, Any],
        function: str | None = None,
        *,
        observer: Observer | None = None,
    ) -> Arrays:
        """Run a function, the main one by default. `observer` sees each stage's outputs."""
        staged = self._function(function)
        bound = arguments.bind(staged.inputs, inputs)
        values = {("input", name): xla.to_device(a, self._device) for name, a in bound.items()}
        last_use = {(a.kind, a.name): stage for stage in staged.stages for a in stage.arguments}
        for stage in staged.stages:
            taken = [
                self.weight(a) if a.kind == "weight" else values[a.kind, a.name]
                for a in stage.arguments
            ]
            results = self.executable(stage.program)(taken)
            made = {spec.name: result for spec, result in zip(stage.outputs, results, strict=True)}
            values.update({("value", name): result for name, result in made.items()})
            if not self._resident:  # Or the next stages' weights would pile up behind this call.
                xla.wait_for(results)
            del taken
            if observer:
                observer(stage, {name: xla.to_host(result) for name, result in made.items()})
            for key in ((a.kind, a.name) for a in stage.arguments):
                if last_use[key] is stage and key[1] not in staged.results:
                    values.pop(key, None)
        return {
            spec.name: xla.to_host(values["value", name])
            for spec, name in zip(staged.outputs, staged.results, strict=True)
            if spec.dtype != TOKEN
        }

    def weight(self, operand: Operand) -> xla.Buffer:
        """A stage's weight argument, checked and on the device."""
        if operand in self._held:
            return self._held[operand]
        tensor = self.weights[operand.name]
        if operand.index is None:
            array = tensor.read()
        else:
            if operand.name not in self._checked:
                tensor.checksum()  # Raises if it is damaged; a slice has no checksum of its own.
                self._checked.add(operand.name)
            array = tensor[operand.index : operand.index + 1]
        buffer = xla.to_device(array, self._device)
        if self._resident:
            self._held[operand] = buffer
        return buffer

    def executable(self, program: str) -> xla.Loaded:
        if program not in self._loaded:
            self._loaded[program] = self._load(program) or self._compile(program)
        return self._loaded[program]

    def _load(self, program: str) -> xla.Loaded | None:
        if not self._trusted:
            return None
        key = (self._target.name, program)
        stored = next((e for e in self.manifest.executables if (e.target, e.program) == key), None)
        reason = self._target.mismatch(stored.build) if stored else "the bundle has none"
        if stored and not reason:
            raw = self._bundle.read(stored.path)
            try:
                loaded = xla.load_executable(raw, self._target, self._device)
                self.executables_loaded.add(stored.path)
                return loaded
            except xla.XlaError as error:
                reason = f"XLA refused it ({str(error).splitlines()[0]})"
        if reason and reason not in self._warned:
            self._warned.add(reason)
            message = "can't use a stored %s executable: %s. Compiling the portable program."
            logger.warning(message, self._target.name, reason)
        return None

    def _compile(self, program: str) -> xla.Loaded:
        portable = self._bundle.program(program)
        with xla.compile_errors(self._target, f"program {program[:12]}"):
            return xla.compile_and_load(portable, self._target, self._device)

    def _function(self, name: str | None) -> StagedFunction:
        functions = self.manifest.functions
        if name is not None and name not in functions:
            raise InputError(
                f"the bundle has no function {name}",
                f"{did_you_mean(name, functions)} It has: {', '.join(functions)}.".strip(),
            )
        staged = functions[name or next(iter(functions))]
        arguments.require_static(staged.inputs)
        return staged

    def _weights_fit(self) -> bool:
        size = sum(weight.nbytes for weight in self.manifest.weights.values())
        scratch = max(
            (
                e.memory.temporary_bytes
                for e in self.manifest.executables
                if e.target == self.target
            ),
            default=0,
        )
        room = xla.memory_limit(self._device) or 0.6 * psutil.virtual_memory().available
        return bool(size + scratch < 0.95 * room)
