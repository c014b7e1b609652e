"""Which of a checkpoint's tensors make each of a model's parameters.

Keys aren't parameter names: transformers renames old ones, adds or drops the base model's
prefix, ties embeddings and fuses experts. Its own tables of these rules are used here.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from hloflow.spec import dtypes
from hloflow.spec.errors import InputError, first_line, some
from hloflow.spec.signature import TensorSpec
from hloflow.spec.wiring import NUMBER, Operand
from hloflow.tasks.sources.calling.arrays import Module, Tensor, dtype_name, names_of_each
from hloflow.tasks.sources.read.torch.exporter import Binding, spec_of
from hloflow.tasks.sources.read.torch.lowering import graph
from hloflow.tasks.sources.read.torch.lowering.decompose import Graph, Node, decompositions
from hloflow.tasks.sources.read.torch.lowering.table import Value


def tied_groups(model: Module) -> dict[str, list[str]]:
    """For each name in the model's state, all the names of that tensor, its owner's first."""
    tied, borrowed = names_of_each(model.state_dict(keep_vars=True)), model.all_tied_weights_keys
    return {name: sorted(names, key=borrowed.__contains__) for name, names in tied.items()}


def expected_checkpoint(model: Module) -> dict[str, TensorSpec]:
    """The tensors that `save_pretrained` would write."""
    groups = tied_groups(model)
    state = {name: t for name, t in model.state_dict().items() if groups[name][0] == name}
    saved = loading.revert_weight_conversion(model, state)
    return {name: spec_of(name, tensor) for name, tensor in saved.items()}


def destinations(model: Module, keys: Iterable[str]) -> Iterator[tuple[str, str | None, Any]]:
    """Each key, its name in the model's state, and the pattern of any converter that takes it."""
    rules, state = get_model_conversion_mapping(model), model.state_dict()
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    scope = model.base_model_prefix, state
    for key in keys:
        slot, pattern = loading.rename_source_key(key, renamings, converters, *scope)
        if slot not in state and key in state:
            slot, pattern = loading.rename_source_key(key, [], [], *scope)
        yield key, slot if slot in state else None, pattern


def held_by(model: Module, keys: Iterable[str], wanted: Callable[[Module], bool]) -> list[str]:
    """The keys that go into a module of that kind."""
    owners = ((key, slot.rpartition(".")[0]) for key, slot, _ in destinations(model, keys) if slot)
    return [key for key, path in owners if wanted(model.get_submodule(path))]


def never_rounded(model: Module, keys: Iterable[str], asked: str | None) -> dict[str, str]:
    """The keys of what transformers keeps in f32 or doesn't train, with the types that it has."""
    if asked not in dtypes.HALF_PRECISION:
        return {}
    state, buffers = model.state_dict(), dict(model.named_buffers(remove_duplicate=False))
    slots = {key: slot for key, slot, _ in destinations(model, sorted(keys)) if slot}
    types = {key: dtype_name(state[slot]) for key, slot in slots.items()}
    return {k: t for k, t in types.items() if t == "float32" or slots[k] in buffers}


class CheckpointMatch:
    """A checkpoint's tensors, matched with the state of a model on the meta device."""

    def __init__(self, model: Module, checkpoint: Mapping[str, TensorSpec], url: str) -> None:
        self._model, self._checkpoint, self._url = model, checkpoint, url
        self._state = model.state_dict()
        self._groups = tied_groups(model)
        self._shapes: dict[str, tuple[int | None, ...]] = {}
        self._bindings: dict[str, Binding] = {}
        self._stacked: dict[str, Binding] = {}
        self._traced: dict[object, Graph] = {}
        self.unexpected: list[str] = []
        self._match()

    def _match(self) -> None:
        rules = get_model_conversion_mapping(self._model)
        converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        fused: dict[str, list[tuple[str, str]]] = defaultdict(list)
        keys = sorted(self._checkpoint, key=loading.dot_natural_key)
        for key, slot, pattern in destinations(self._model, keys):
            if slot is None:
                self.unexpected.append(key)
            elif pattern is not None:
                fused[slot].append((pattern, key))
            elif slot in self._bindings:
                raise InputError(
                    f"{self._url} has both {self._bindings[slot].weights[0].name} and {key}, "
                    f"and either could be {slot}",
                    "Save the checkpoint again with only one of them.",
                )
            else:
                self._bindings[slot] = Binding((self._checkpoint[key],))
                self._shapes[slot] = self._checkpoint[key].shape
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        for slot, sources in fused.items():
            self._trace_conversion(slot, by_pattern[sources[0][0]], sources)

    def _trace_conversion(self, slot: str, converter: Any, sources: list[tuple[str, str]]) -> None:
        """Record what a converter does to its tensors, for the program to do the same."""
        weights = tuple(self._checkpoint[key] for _, key in sources)
        made = [slot]

        def run(tensors: Sequence[Tensor]) -> list[Tensor]:
            fresh = copy.deepcopy(converter)
            for (pattern, key), tensor in zip(sources, tensors, strict=True):
                fresh.add_tensor(slot, key, pattern, tensor)
            results = fresh.convert(slot, model=self._model, config=self._model.config)
            made[:] = results
            return [each[0] if isinstance(each, list) else each for each in results.values()]

        held, shapes = self._state[slot], tuple(spec.shape for spec in weights)
        blanks = (torch.empty(shape, dtype=held.dtype, device="meta") for shape in shapes)
        # Hundreds of experts take long to trace, and every layer's are joined in the same way.
        kind = id(converter), *(pattern for pattern, _ in sources), shapes, held.dtype, held.shape
        try:
            traced = self._traced.get(kind) or make_fx(run, decompositions())([*blanks]).graph
        except (RuntimeError, ValueError, IndexError) as error:
            keys = some(key for _, key in sources)
            raise InputError(
                f"{slot} can't be made from {keys} in {self._url}: {first_line(error)}",
                "Some of its tensors are missing or of the wrong shape. Check the checkpoint.",
            ) from None
        if made == [slot]:
            self._traced[kind] = traced
        given = dict(zip(traced.find_nodes(op="placeholder"), weights, strict=True))
        stacks = _stacks(given)
        for name, node in zip(made, traced.output_node().args[0], strict=True):
            self._bindings[name] = Binding(weights, partial(_assemble, traced, node, given))
            if stacks:
                assemble = partial(_assemble, traced, node, stacks)
                self._stacked[name] = Binding(tuple(stacks.values()), assemble, stacks=True)
            self._shapes[name] = tuple(node.meta["val"].shape)

    def stacked(self, slot: str) -> Binding | None:
        """The same parameter from whole stacks, where the checkpoint has it expert by expert."""
        return self._stacked.get(slot)

    def holds(self, slot: str) -> bool:
        """Whether the checkpoint has this very name, and not only one that is tied to it."""
        return slot in self._bindings

    def _holder(self, slot: str) -> str | None:
        """The name, of all those tied to `slot`, that the checkpoint has it under."""
        return next((name for name in (slot, *self._groups[slot]) if name in self._bindings), None)

    def bind(self, slots: Sequence[str]) -> dict[str, Binding]:
        """The bindings of these parameters, or a refusal if any is missing or of another shape."""
        holders = {slot: holder for slot in slots if (holder := self._holder(slot))}
        if missing := [slot for slot in slots if slot not in holders]:
            raise self._missing(missing)
        for slot, holder in holders.items():
            if self._shapes[holder] != tuple(self._state[slot].shape):
                keys = some(spec.name for spec in self._bindings[holder].weights)
                raise InputError(
                    f"{keys} in {self._url} gives {slot} the shape {list(self._shapes[holder])}, "
                    f"but the config needs {list(self._state[slot].shape)}",
                    "The config and the weights are of different models, or tensors are missing.",
                )
        return {slot: self._bindings[holder] for slot, holder in holders.items()}

    def _missing(self, slots: list[str]) -> InputError:
        fix = "Weights are never made up. Check that the config and the weights belong together."
        head = self._model.get_output_embeddings()
        if len(slots) == 1 and self._model.get_submodule(slots[0].rpartition(".")[0]) is head:
            fix = "If it is the embedding matrix, set tie_word_embeddings to true in config.json."
        return InputError(
            f"{some(slots)} {'is' if len(slots) == 1 else 'are'} missing from {self._url}",
            f"It has tensors that the model lacks: {some(self.unexpected, 3)}."
            if self.unexpected
            else "",
            fix,
        )

    def keys(self) -> dict[str, str]:
        """The checkpoint's key for each parameter that is stored as it is."""
        holders = {slot: self._holder(slot) for slot in self._state}
        return {
            slot: self._bindings[holder].weights[0].name
            for slot, holder in holders.items()
            if holder and not self._bindings[holder].assemble
        }

    def ties(self) -> dict[str, str]:
        """Keys that the config ties to another key of the checkpoint, and that other key."""
        keys = self.keys()
        pairs = ((keys[slot], keys.get(self._groups[slot][0])) for slot in keys)
        return {key: owner for key, owner in pairs if owner and owner != key}


def _stacks(weights: Mapping[Node, TensorSpec]) -> dict[Node, TensorSpec]:
    """The nodes that stack the weights, if each goes into one, and only a number tells it apart."""
    stacks = {}
    for node in dict.fromkeys(user for weight in weights for user in weight.users):
        if node.target is not torch.ops.aten.stack.default or any(node.args[1:]):
            return {}
        own = [weights.get(each) for each in node.args[0]]
        specs = [spec for spec in own if spec and NUMBER not in spec.name]
        if len(own) < 2 or len(specs) < len(own) or len({spec.dtype for spec in specs}) > 1:
            return {}
        first, second = (spec.name for spec in specs[:2])
        at = next((n for n, letter in enumerate(first) if letter != second[n : n + 1]), 0)
        stack = Operand(kind="weight", name=first[:at] + NUMBER + first[at + 1 :], count=len(own))
        if stack.names != [spec.name for spec in specs]:
            return {}
        stacks[node] = specs[0].replace(name=stack.name, shape=(len(own), *specs[0].shape))
    return stacks


def _assemble(traced: Graph, result: Node, nodes: Iterable[Node], *weights: Value) -> Value:
    known = dict(zip(nodes, weights, strict=True))
    return graph.evaluate(traced, [result], known.__getitem__, keep_apart=True, known=known)[0]
