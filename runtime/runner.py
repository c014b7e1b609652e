"""Running a bundle's stages in order."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from hloflow.runtime import arguments, effects, padding, sizes, xla
from hloflow.runtime.evaluate import Run, Value, evaluate
from hloflow.runtime.executables import Devices, Executables
from hloflow.runtime.generate import argmax, context, session
from hloflow.runtime.generate.described import DescribedContext
from hloflow.runtime.generate.messages import Messages
from hloflow.runtime.generate.results import Pieces, Written
from hloflow.runtime.generate.saved import SavedStates
from hloflow.runtime.generate.tokenizer import Text
from hloflow.runtime.hosting import find_hosting, weights_fit
from hloflow.runtime.placement import BoundStage, PlacedWeights
from hloflow.runtime.stateful import Stateful
from hloflow.runtime.texts import Texts, run_encoded
from hloflow.spec import dataflow
from hloflow.spec.dtypes import Arrays
from hloflow.spec.errors import InputError
from hloflow.spec.generation import long_steps, with_role
from hloflow.spec.manifest import Manifest
from hloflow.spec.signature import TOKEN
from hloflow.spec.wiring import Operand, Stage, StagedFunction, choose_function, is_traced, parts
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.bundle.weights import source_weights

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
        hosting = find_hosting(bundle.manifest, target)
        self.bundle, self.manifest, self.target = bundle, bundle.manifest, hosting.target.name
        self.weights = source_weights(bundle)
        """Lazy tensors by name: `weights[name][2:4]` reads only those rows."""
        self._stored = bundle.weights
        self.resident = weights_fit(bundle.manifest, hosting) if resident is None else resident
        """Whether weights stay on their devices between calls; if not, each stage reads its own."""
        self.executables = Executables(bundle, hosting, use_stored=executables)
        self._target, self._groups = hosting.target, hosting.groups
        self._loaded: dict[tuple[str, Devices], xla.Loaded] = {}
        self.loads_each_stage = hosting.target.platform == "cuda"
        """Whether each stage of a decode step has its own instance of its executable.

        An instance records its CUDA graph again whenever its buffers' addresses change, which for
        one that the layers share is at every call.
        """
        self._placed = PlacedWeights(bundle.weights, self.resident)
        self._own: dict[tuple[str, int], xla.Loaded] = {}
        self._bound: dict[str, dict[int, BoundStage]] = {}
        """By function and stage, where the weights are resident."""
        self._dataflows: dict[str, tuple[dataflow.Dataflow[int], list[Operand]]] = {}
        self._argmax: dict[tuple[Any, ...], xla.Loaded | None] = {}
        self._views: dict[str, LoadedBundle] = {}
        self._whole: Manifest = self.manifest
        """With the functions that a view doesn't have."""

    @classmethod
    def to_check(cls, bundle: Bundle, target: str | None, executables: bool) -> LoadedBundle:
        """It keeps no weights, and stand-ins answer its effects."""
        return cls(
            bundle, target=target, executables=executables, resident=False, host=effects.stand_in
        )

    def rewired(self, manifest: Manifest) -> LoadedBundle:
        """The same executables and weights, called as another manifest says."""
        other = copy.copy(self)
        other.bundle, other.manifest = replace(self.bundle, manifest=manifest), manifest
        other._own, other._bound, other._dataflows, other._views = {}, {}, {}, {}
        return other

    def with_only(self, function: str) -> LoadedBundle:
        """For a language model, as if it had only the batch size of that function."""
        if function not in self._views:
            part = next(each for each in parts(self.manifest.functions) if function in each)
            alone = len(part) in (1, len(self.manifest.functions))
            view = self if alone else self.rewired(self.manifest.only(part))
            self._views |= dict.fromkeys(part, view)
        return self._views[function]

    @property
    def batches(self) -> list[int]:
        """The batch sizes of a traced language model, the smallest first."""
        traced = filter(is_traced, self.manifest.functions.values())
        return sorted({function.sizes["batch"] for function in traced})

    def at_batch(self, rows: int) -> LoadedBundle:
        """With only the smallest batch size that holds so many rows, or else the largest."""
        batch = next((size for size in self.batches if size >= rows), self.batches[-1])
        functions = self.manifest.functions.items()
        return self.with_only(next(name for name, f in functions if f.sizes["batch"] == batch))

    def context(self, prompts: int, longest: int, slots: int) -> context.Context | DescribedContext:
        """The state for so many prompts, or for the most that one batch holds."""
        if self.batches:
            return context.Context(self.at_batch(prompts))
        functions = self.manifest.functions
        return DescribedContext.cheapest(functions, self._call_once, prompts, longest, slots)

    def _call_once(self, function: str, inputs: Arrays) -> Mapping[str, Any]:
        return self.call(function, [inputs], {})[0]

    def sizes(self, function: str) -> sizes.Sizes:
        return sizes.Sizes.of(self.manifest.functions, function, self._target.platform == "cpu")

    def stateful(self) -> Stateful:
        """An object whose calls keep their state on the device."""
        return Stateful(self)

    @functools.cached_property
    def texts(self) -> Texts:
        return Texts(self.bundle)

    def run_texts(self, texts: str | Sequence[Any], prompt_name: str | None = None) -> Arrays:
        """An embedding model's, a reranker's or a classifier's outputs, a row for each text.

        An item may be a pair of texts. `prompt_name` is one of sentence-transformers' prompts.
        """
        listed = [texts] if isinstance(texts, str) else list(texts)
        return self.run_encoded(self.texts.encode(listed, prompt_name))

    def run_encoded(self, encoded: Sequence[Any]) -> Arrays:
        return run_encoded(self._call_once, self.sizes(self._function(None)[0]), encoded)

    @property
    def product_bits(self) -> int | None:
        """The bits of an f32 operand's mantissa that this bundle's products keep, if not all."""
        return None if self.manifest.job.products == "full" else self._target.product_bits

    def __call__(self, /, **inputs: Any) -> Arrays:
        return self.run(inputs)

    def run(self, inputs: Mapping[str, Any], function: str | None = None) -> Arrays:
        """Run a function, the main one by default, at the cheapest sizes that hold the inputs."""
        function, staged = self._function(function)
        if len((every := self.sizes(function)).functions) == 1 and not staged.dimensions:
            return self.with_only(function)._run_sized(inputs, function)
        named, pieces = arguments.by_name(inputs, staged.inputs, "input", staged.ignored), []
        for name, own in every.calls({n: arguments.as_array(n, a) for n, a in named.items()}):
            padded, trims = sizes.pad(self.manifest.functions[name], own)
            pieces.append(padding.trim(self.with_only(name)._run_sized(padded, name), trims))
        return every.joined(pieces)

    def _run_sized(self, inputs: Mapping[str, Any], function: str) -> Arrays:
        """In a bundle with chunks, it may be a loop."""
        (function, staged), functions = self._function(function), self.manifest.functions
        if long_steps(functions) and function == with_role(functions, "decode"):
            function = context.decode_for(functions, inputs)
        loops = staged.role in ("forward", "prefill") and long_steps(functions)
        looped = context.run_looped(self, function, inputs) if loops else None
        return looped or self.run_stored(inputs, function)

    def run_stored(
        self,
        inputs: Mapping[str, Any],
        function: str,
        observer: Observer | None = None,
        ready: Mapping[str, xla.Buffer] | None = None,
    ) -> Arrays:
        """One call of a function as the manifest has it. `observer` sees each stage's outputs.

        With `ready`, more inputs that are already exactly right, its state stays on the device.
        """
        staged = self._function(function)[1]
        inputs = arguments.by_name(inputs, staged.inputs, "input", staged.ignored)
        padded, trims = padding.pad(staged, inputs)
        specs = [spec for spec in staged.inputs if spec.name not in (ready or ())]
        [results] = self.call(
            function, [{**arguments.bind(specs, padded), **(ready or {})}], {}, observer
        )
        for spec in (spec for spec in staged.outputs if spec.errors):
            if failed := int(xla.to_host(results[spec.name])):
                raise InputError(spec.errors[failed - 1], "The source refuses these inputs too.")
        kept = (spec.name for spec in staged.outputs if spec.dtype != TOKEN and not spec.errors)
        stays = () if ready is None else staged.state_outputs
        return padding.trim(
            {n: results[n] if n in stays else xla.to_host(results[n]) for n in kept}, trims
        )

    def generate(
        self,
        prompt: str | Messages | Sequence[str | Messages],
        max_new_tokens: int | None = None,
        *,
        chat: bool = False,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        logprobs: int | None = None,
        **settings: Any,
    ) -> Pieces | list[Written]:
        """A language model's continuation of a text or a chat, in pieces as they come.

        For a list of prompts, it is a list of their whole continuations. `settings` are other
        generation settings, such as `repetition_penalty`, and variables of the chat template, such
        as `tools`. Each result has the attributes of `results.Outcome`.
        """
        session.require_generation(self.manifest)
        choice = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
        named = {"max_new_tokens": max_new_tokens, "stop": stop, **choice}
        settings |= {name: value for name, value in named.items() if value is not None}
        writing = session.Generation(self._text, self.manifest, prompt, chat, settings, logprobs)
        return writing.results(self, self._saved)

    @functools.cached_property
    def _saved(self) -> SavedStates:
        return SavedStates(2 * max(self.batches, default=1))

    @functools.cached_property
    def _text(self) -> Text:
        return Text(self.bundle)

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
        runs, names = list(map(Run, steps)), self._function(function)[1].outputs
        self.advance(function, runs, cache, observer)
        made = (zip(names, run.results, strict=True) for run in runs)
        return [{spec.name: value for spec, value in own if spec.name not in cache} for own in made]

    def likeliest(self, logits: xla.Buffer) -> xla.Buffer | None:
        """The next ids after a decode step, on its device. None if the host must choose."""
        if (key := (logits.shape, logits.dtype)) not in self._argmax:
            whole = self.manifest.layout.tensor_parallel == 1
            self._argmax[key] = argmax.checked(self.executables, logits) if whole else None
        choose = self._argmax[key]
        return choose([logits])[0] if choose else None

    def advance(
        self,
        function: str,
        runs: list[Run],
        cache: dict[str, xla.Buffer],
        observer: Observer | None = None,
        stages: range | None = None,
    ) -> None:
        """Take runs through a function's stages: all, or some after those that they have passed."""
        if function not in self._dataflows:
            function, staged = self._function(function)
            if not self._dataflows and self.resident and self.bundle.serving:
                self._keep_the_rest(function)
            self._dataflows[function] = dataflow.of_stages(_unweighted(staged), lambda n: n)
        staged, resident = self.manifest.functions[function], self.resident
        bound = self._bound.setdefault(function, {}) if resident else {}
        one_device, several_groups = self.manifest.layout.devices == 1, len(self._groups) > 1

        def call_stage(step: dataflow.Call[int], run: Run, taken: list[Value]) -> list[Value]:
            """This runs for every layer of every token."""
            number = step.callee
            if number not in bound:
                if not resident:
                    bound.clear()  # The last stage's weights go before the next one's are read.
                bound[number] = self._bind(function, number)
            stage = bound[number]
            loaded, given = stage.loaded, stage.arguments.copy()
            for (position, name), key, value in zip(stage.others, step.inputs, taken, strict=True):
                if value is None:
                    value = run.values[key] = cache[name]
                if not one_device or type(value) is not xla.DeviceArray:
                    value = run.values[key] = loaded.place(position, value)
                given[position] = value
            results = loaded(given)
            if several_groups:  # A token can't be copied; waiting for it orders effects.
                pairs = zip(staged.stages[number].outputs, results, strict=True)
                results = [xla.to_host(r) if spec.dtype == TOKEN else r for spec, r in pairs]
            # Or the next stages' weights would be loaded while this call still runs.
            if not resident:
                xla.wait_for(results)
            if observer:
                made = zip(stage.makes, map(xla.to_host, results), strict=True)
                observer(staged.stages[number], dict(made))
            for name, result in zip(stage.makes, results, strict=True):
                if name in cache:
                    cache[name] = result
            return results

        order = None
        if runs[1:] or stages is not None:
            stages = range(len(staged.stages)) if stages is None else stages
            order = _interleaved(staged, runs, stages) if runs[1:] else ((n, runs) for n in stages)
        evaluate(*self._dataflows[function], runs, self._stored.read, call_stage, order)

    def _keep_the_rest(self, first: str) -> None:
        """Read now what only later calls need, since the bundle may be pruned by then."""
        assets = (path for path in self.manifest.files if path.startswith("assets/"))
        self.bundle.keep([*self.executables.paths, *assets])
        own = self._weights_of(first)
        for function in self._whole.functions:
            for key, operand in self._weights_of(function).items():
                if key not in own:
                    self._placed.keep(operand, key[-1])

    def _weights_of(self, function: str) -> dict[tuple[str, int | None, Devices], Operand]:
        return {
            (a.name, a.index, self._groups[self._whole.layout.group_of(function, number)]): a
            for number, stage in enumerate(self._whole.functions[function].stages)
            for a in stage.weights.values()
        }

    def _bind(self, function: str, number: int) -> BoundStage:
        staged = self.manifest.functions[function]
        stages, program = staged.stages, staged.stages[number].program
        loaded = self.executable(program, self.manifest.layout.group_of(function, number))
        repeated = any(stage.program == program for stage in stages[:number])
        if self.loads_each_stage and repeated and staged.role == "decode":
            if (function, number) not in self._own:
                self._own[function, number] = self.executables.again(loaded)
            loaded = self._own[function, number]
        bound = self._placed.bind(stages[number], loaded)
        self.read_ahead(function, number + 1)
        return bound

    def read_ahead(self, function: str, number: int) -> None:
        """Have the disk fetch a stage's weights while the stage before it runs."""
        for stage in self.manifest.functions[function].stages[number : number + 1]:
            whole = (a for a in stage.weights.values() if a.index is None)
            self._stored.read_ahead(name for operand in whole for name in operand.names)

    def weight(self, operand: Operand) -> xla.Buffer:
        """A weight argument, checked, and placed as the first stage that takes it has it."""
        program, group, position = self._first_uses[operand]
        return self._placed.place(operand, self.executable(program, group), position)

    @functools.cached_property
    def _first_uses(self) -> dict[Operand, tuple[str, int, int]]:
        uses: dict[Operand, tuple[str, int, int]] = {}
        for name, function in self.manifest.functions.items():
            for number, stage in enumerate(function.stages):
                group = self.manifest.layout.group_of(name, number)
                for position, operand in enumerate(stage.arguments):
                    uses.setdefault(operand, (stage.program, group, position))
        return uses

    def executable(self, program: str, group: int = 0) -> xla.Loaded:
        key = (program, self._groups[group])
        if key not in self._loaded:
            self._loaded[key] = self._load(*key).answered_by(self._host)
        return self._loaded[key]

    def _load(self, program: str, devices: Devices) -> xla.Loaded:
        return self.executables.load(program, devices)

    def _function(self, name: str | None) -> tuple[str, StagedFunction]:
        functions = self.manifest.functions
        name = choose_function(functions, name)
        effects.require_served(self.manifest, name, self._target.name, self._host)
        arguments.require_static(functions[name].inputs)
        return name, functions[name]


def _unweighted(function: StagedFunction) -> StagedFunction:
    """Weights are bound to their stages once, so the evaluator needn't pass them at each call."""
    kept = (tuple(a for a in stage.arguments if a.kind != "weight") for stage in function.stages)
    stages = (stage.replace(arguments=a) for stage, a in zip(function.stages, kept, strict=True))
    return function.replace(stages=tuple(stages))


def _interleaved(
    function: StagedFunction, runs: list[Run], stages: range
) -> Iterator[tuple[int, list[Run]]]:
    """Stages and runs, such that a stage does every run at once wherever the cache allows.

    A run can go ahead of the one before only when that is done with the tensor it overwrites.
    """
    return ((n, [run]) for group in function.by_state(stages) for run in runs for n in group)
