"""Weights that a config ties ship once, if their values really are the same."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from hloflow.spec.errors import InputError, some
from hloflow.spec.options import Options
from hloflow.spec.packing import part_name
from hloflow.storage.tensors.lazy import LazyTensor
from hloflow.tasks.base.model import Function, Model


def settle_ties(model: Model, options: Options) -> Model:
    ties, weights = model.transforms.ties, model.weights
    if not ties:
        return model
    same = {
        key: owner
        for key, owner in ties.items()
        if {key, owner} <= weights.keys()
        and _equal(weights[key], weights[owner], compare=model.transforms.compare_ties)
    }
    functions = {name: _renamed(function, same) for name, function in model.functions.items()}
    staged = model.programs.functions.values() if model.programs else ()
    operands = [a for function in functions.values() for a in function.arguments]
    operands += (a for function in staged for stage in function.stages for a in stage.arguments)
    taken = {name for a in operands if a.kind == "weight" for name in a.names}
    taken |= {name for name in weights if part_name(name) in taken}
    spare, notes = {*ties, *ties.values()} - taken, list(model.notes)
    if untied := sorted(ties.keys() - same.keys()):
        if model.programs and (unused := [key for key in untied if key in spare]):
            raise InputError(
                f"the model in {options.checkpoint} uses {some(unused)}, and the bundle's "
                "programs don't",
                "Convert the checkpoint itself.",
            )
        notes.append(
            f"The config ties {untied[0]} to {ties[untied[0]]}, but their values "
            "differ, so both are kept, as transformers keeps them."
        )
    kept = {name: tensor for name, tensor in weights.items() if name not in spare}
    notes = list(dict.fromkeys(notes))
    return replace(model, functions=functions, weights=kept, notes=tuple(notes), tied=same)


def _equal(a: LazyTensor, b: LazyTensor, *, compare: bool) -> bool:
    """Their bytes are read only to `compare` two separate copies."""
    alike = (a.dtype, a.shape) == (b.dtype, b.shape)
    return alike and (a == b or not compare or a.checksum() == b.checksum())


def _renamed(function: Function, names: Mapping[str, str]) -> Function:
    renamed = (a.replace(name=names.get(a.name, a.name)) for a in function.arguments)
    repeats = (
        replace(each, names={names.get(a, a): names.get(b, b) for a, b in each.names.items()})
        for each in function.repeats
    )
    return replace(function, arguments=tuple(renamed), repeats=tuple(repeats))
