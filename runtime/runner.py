"""Running a bundle's stages in order."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from hloflow.runtime import arguments, effects, padding, schedule, xla
from hloflow.runtime.executables import Devices, Executables
from hloflow.runtime.generate.tokenizer import Text
from hloflow.runtime.hosting import find_hosting, weights_fit
from hloflow.spec.dtypes import Array, Arrays
from hloflow.spec.manifest import Manifest
from hloflow.spec.signature import TOKEN
from hloflow.spec.wiring import Operand, Stage, StagedFunction, choose_function
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.bundle.weights import Weights

Observer = Callable[[Stage, Arrays], None]


class LoadedBundle:
    """A bundle on its devices. Call it, with inputs by name, to run its main function."""

    def __init__(
        self,
        bundle: Bundle,
        *,
        target: str | None = None,
        executables: bool = True,
        resident: bool | None = None,
        host: effects.Host | None = None,
    ) -> None:
        self._host = host or effects.Bound(None)
        self._bundle = bundle
        hosting = find_hosting(bundle.manifest, target)
        self._target, self._groups = hosting.target, hosting.groups
        self._loaded: dict[tuple[str, Devices], xla.Loaded] = {}
        self._held: dict[tuple[str, int | None, Devices], xla.Buffer] = {}
        self._ready: dict[tuple[str, int], dict[int, xla.Buffer]] = {}
        """By function and stage, the resident weights by their position among its arguments."""
        self._releases: dict[str, list[list[schedule.Key]]] = {}
        self._resident = weights_fit(bundle.manifest, hosting) if resident is None else resident
        self._executables = Executables(bundle, hosting, use_stored=executables)

    @property
    def executables_loaded(self) -> set[str]:
        """The paths of the stored executables in use. Other programs were compiled here."""
        return self._executables.in_use

    @property
    def executables_foreign(self) -> dict[str, str]:
        """By path, why each stored executable that was built for other machines is passed over."""
        return self._executables.foreign

    @property
    def executables_broken(self) -> dict[str, str]:
        """The same for each that should work here, and doesn't load or fails on its first call."""
        return self._executables.broken

    @property
    def product_bits(self) -> int | None:
        """The bits of an f32 operand's mantissa that this bundle's products keep, if not all."""
        return None if self.manifest.job.products == "full" else self._target.product_bits

    @property
    def bundle(self) -> Bundle:
        return self._bundle

    @property
    def target(self) -> str:
        return self._target.name

    @property
    def resident(self) -> bool:
        """Whether weights stay on their devices between calls; if not, each stage reads its own."""
        return self._resident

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
        function, staged = self._function(function)
        padded, trims = padding.pad(staged, inputs)
        [results] = self.call(function, [arguments.bind(staged.inputs, padded)], {}, observer)
        kept = (spec.name for spec in staged.outputs if spec.dtype != TOKEN)
        return padding.trim({name: xla.to_host(results[name]) for name in kept}, trims)

    def generate(
        self, prompt: str, max_new_tokens: int | None = None, *, chat: bool = False
    ) -> Iterator[str]:
        """A language model's greedy continuation, in pieces as they come."""
        from hloflow.runtime.generate import session  # Which imports this module for its types.

        session.require_generation(self.manifest)
        ids = self._text.encode(prompt, chat=chat)
        session.room_after(self.manifest, len(ids), max_new_tokens)
        tokens = session.greedy(self, ids, max_new_tokens, self._text.stop)
        return self._text.pieces(tokens, after=() if chat else ids)

    @functools.cached_property
    def _text(self) -> Text:
        return Text(self._bundle)

    def call(
        self,
        function: str,
        steps: Sequence[Arrays],
        cache: dict[str, xla.Buffer],
        observer: Observer | None = None,
    ) -> list[dict[str, xla.Buffer]]:
        """Each step's outputs, left on the devices, for inputs that are already exactly right.

        The tensors in `cache` are inputs of every step, and each step replaces them there.
        """
        function, staged = self._function(function)
        if function not in self._releases:
            self._releases[function] = schedule.releases(staged)
        values = [{("input", name): array for name, array in step.items()} for step in steps]
        weights: dict[int, xla.Buffer] = {}
        current = None
        for number, step in schedule.interleave(staged, len(steps)):
            stage = staged.stages[number]
            loaded = self.executable(stage.program, self.manifest.layout.group_of(function, number))
            if number != current:
                weights = {}  # The last stage's go before the next one's are read.
                weights, current = self._stage_weights(function, number, loaded), number
            made = self._call_stage(stage, loaded, weights, values[step], cache)
            if observer:
                observer(stage, {name: xla.to_host(result) for name, result in made.items()})
            for name, result in made.items():
                if name in cache:
                    cache[name] = result
                values[step]["value", name] = result
            for key in self._releases[function][number]:
                values[step].pop(key, None)
        named = list(zip(staged.outputs, staged.results, strict=True))
        return [
            {spec.name: own["value", name] for spec, name in named if spec.name not in cache}
            for own in values
        ]

    def _call_stage(
        self,
        stage: Stage,
        loaded: xla.Loaded,
        weights: Mapping[int, xla.Buffer],
        values: dict[schedule.Key, xla.Buffer],
        cache: Mapping[str, xla.Buffer],
    ) -> dict[str, xla.Buffer]:
        taken = []
        for position, a in enumerate(stage.arguments):
            if position in weights:
                taken.append(weights[position])
                continue
            key = (a.kind, a.name)
            values[key] = loaded.place(position, values[key] if key in values else cache[a.name])
            taken.append(values[key])
        results = loaded(taken)
        if len(self._groups) > 1:  # A token can't be copied; waiting for it orders effects.
            pairs = zip(stage.outputs, results, strict=True)
            results = [xla.to_host(r) if spec.dtype == TOKEN else r for spec, r in pairs]
        if not self._resident:  # Or the next stages' weights would pile up behind this call.
            xla.wait_for(results)
        return {spec.name: result for spec, result in zip(stage.outputs, results, strict=True)}

    def _stage_weights(
        self, function: str, number: int, loaded: xla.Loaded
    ) -> dict[int, xla.Buffer]:
        if (function, number) in self._ready:
            return self._ready[function, number]
        taken = enumerate(self.manifest.functions[function].stages[number].arguments)
        weights = {p: self._placed(a, loaded, p) for p, a in taken if a.kind == "weight"}
        if self._resident:
            self._ready[function, number] = weights
        self.read_ahead(function, number + 1)
        return weights

    def read_ahead(self, function: str, number: int) -> None:
        """Have the disk fetch a stage's weights while the stage before it runs."""
        for stage in self.manifest.functions[function].stages[number : number + 1]:
            whole = (a for a in stage.arguments if a.kind == "weight" and a.index is None)
            self.weights.read_ahead(operand.name for operand in whole)

    def weight(self, operand: Operand) -> xla.Buffer:
        """A weight argument, checked, and placed as the first stage that takes it has it."""
        program, group, position = self._first_uses[operand]
        return self._placed(operand, self.executable(program, group), position)

    @functools.cached_property
    def _first_uses(self) -> dict[Operand, tuple[str, int, int]]:
        uses: dict[Operand, tuple[str, int, int]] = {}
        for name, function in self.manifest.functions.items():
            for number, stage in enumerate(function.stages):
                group = self.manifest.layout.group_of(name, number)
                for position, operand in enumerate(stage.arguments):
                    uses.setdefault(operand, (stage.program, group, position))
        return uses

    def _placed(self, operand: Operand, loaded: xla.Loaded, position: int) -> xla.Buffer:
        key = (operand.name, operand.index, loaded.devices)
        if key in self._held:
            return loaded.place(position, self._held[key])
        tensor = self.weights[operand.name]
        if tensor.record.split and tensor.record.chunks and operand.index is None:
            # Each chunk has its own digest, and lies within one device's part.
            buffer = loaded.place_parts(position, tensor.shape, tensor.__getitem__)
        else:
            buffer = loaded.place(position, self._read(operand))
        if self._resident:
            self._held[key] = buffer
        return buffer

    def _read(self, operand: Operand) -> Array:
        """From a local safetensors file this is a mapping, so a device copies only its part."""
        tensor = self.weights[operand.name]
        if operand.index is None:
            return tensor.read()
        return tensor[operand.index : operand.index + 1]

    def executable(self, program: str, group: int = 0) -> xla.Loaded:
        key = (program, self._groups[group])
        if key not in self._loaded:
            self._loaded[key] = self._load(*key).answered_by(self._host)
        return self._loaded[key]

    def _load(self, program: str, devices: Devices) -> xla.Loaded:
        return self._executables.load(program, devices)

    def _function(self, name: str | None) -> tuple[str, StagedFunction]:
        functions = self.manifest.functions
        name = choose_function(functions, name)
        effects.require_served(self.manifest, name, self._target.name, self._host)
        arguments.require_static(functions[name].inputs)
        return name, functions[name]
