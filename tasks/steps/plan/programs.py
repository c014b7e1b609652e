"""Cutting a model's functions, in a child process, unless the cache has their stages."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from pydantic import ConfigDict

from hloflow.runtime.targets.toolkit import installed_version
from hloflow.spec import digests
from hloflow.spec.packing import part_name
from hloflow.spec.signature import Record
from hloflow.spec.wiring import Operand, StagedFunction, State, all_stages, find_head
from hloflow.storage.code_digest import code_digest
from hloflow.storage.tensors.lazy import AbsentTensor
from hloflow.storage.tensors.packed import PackedTensor
from hloflow.tasks.base import repeats
from hloflow.tasks.base.job import Job
from hloflow.tasks.base.model import Function, Programs
from hloflow.tasks.base.process import child, progress
from hloflow.tasks.base.survey import compute_precision, survey

T = TypeVar("T")


class _Stored(Record):
    """What cutting takes or gives, as JSON."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    functions: dict[str, Function] = {}  # noqa: RUF012  (pydantic copies it)
    programs: Programs | None = None


def cut_cached(
    functions: Mapping[str, Function], job: Job, packed: Mapping[str, PackedTensor]
) -> Programs:
    """The stages depend on no weight's values, so the next checkpoint has the same."""
    codes = {name: tensor.encoding for name, tensor in packed.items()}
    described = _Stored(functions=dict(functions)).model_dump_json()
    tools = code_digest(__name__), installed_version("jaxlib")
    key = digests.digest_of(described, job.options.stages, codes, tools)
    if (stored := _Stored.if_whole(job.cache.get("exports", key))) and stored.programs:
        return stored.programs
    asked = functions, job.options.stages, packed
    programs = child.call(cut_functions, *asked, doing="cutting the model into stages")
    job.cache.put("exports", key, _Stored(programs=programs).model_dump_json().encode())
    return programs


def cut_functions(
    functions: Mapping[str, Function], count: int | None, packed: Mapping[str, PackedTensor]
) -> Programs:
    """Functions that differ only in how many of one module's results they give share its stages."""
    staged, portable, plain = {}, {}, {}
    done: dict[object, StagedFunction] = {}
    hidden = {layer.output for function in functions.values() for layer in function.layers}
    for name, function in sorted(functions.items(), key=lambda item: -len(item[1].outputs)):
        key = function.module, function.arguments
        if key not in done:
            progress.report("read", doing=f"cutting {name} into stages")
            done[key], programs = repeats.staged(function, count)
            portable.update(programs)
            plain.update(programs)
            done[key] = _with_parts(done[key], packed, portable)
        results = done[key].results[: len(function.outputs)]
        own = done[key].replace(
            outputs=function.outputs,
            results=results,
            role=function.role,
            sizes=dict(function.sizes),
            state=function.state,
            lengths=function.lengths,
            ignored=function.ignored,
            size_of=function.size_of,
            dimensions=function.dimensions,
            text=function.text,
        )
        staged[name] = _in_place(own.replace(head=find_head(own, hidden)), portable)
    staged = {name: staged[name] for name in functions}
    used = (stage.program for stage in all_stages(staged))
    return survey(staged, {key: portable[key] for key in used}, compute_precision(plain.values()))


def _with_parts(
    function: StagedFunction, packed: Mapping[str, PackedTensor], portable: dict[str, bytes]
) -> StagedFunction:
    """With each stage taking the parts of its packed weights. Layers that are alike stay so."""
    from hloflow.ir.rewrite import expert_stacks, packed_arguments

    @functools.cache
    def is_mixed(stack: Operand) -> bool:
        return len({packed[n].encoding if n in packed else None for n in stack.names}) > 1

    function = expert_stacks.taken_apart(function, portable, is_mixed)
    keys: dict[object, str] = {}
    stages = []
    for stage in function.stages:
        taken = {at: a for at, a in stage.weights.items() if a.names[0] in packed}
        own = {at: _as_taken(packed[a.names[0]], a) for at, a in taken.items()}
        types = [(at, t.packing, *(p.dtype for p in t.parts.values())) for at, t in own.items()]
        if (use := (stage.program, *types)) not in keys and own:
            keys[use] = _edited(portable, stage.program, packed_arguments.take_parts, own)
        kept = [a for at, a in enumerate(stage.arguments) if at not in taken]
        kept += (
            a.replace(name=part_name(a.name, p)) for n, a in taken.items() for p in own[n].parts
        )
        stages.append(stage.replace(program=keys.get(use, stage.program), arguments=tuple(kept)))
    return function.replace(stages=tuple(stages))


def _edited(portable: dict[str, bytes], key: str, edit: Callable[[Any, T], None], how: T) -> str:
    """Add a changed copy of a program, and give its key."""
    from hloflow.ir import mlir

    with mlir.parsed(portable[key]) as module:
        edit(module, how)
        program = mlir.to_portable(module)
    portable[new := digests.digest(program)[:32]] = program
    return new


def _as_taken(tensor: PackedTensor, operand: Operand) -> PackedTensor:
    if count := operand.count:
        parts = {path: AbsentTensor(p.dtype, (count, *p.shape)) for path, p in tensor.parts.items()}
        return replace(tensor, parts=parts).changed(tensor.packing.stacked(count))
    index = operand.index
    layer = tensor if index is None else tensor.rows(index, index + 1)
    assert isinstance(layer, PackedTensor), "a stack is packed a layer at a time"
    return layer


def _where_safe(function: StagedFunction) -> Iterator[State]:
    """An export's state is updated in place only by the last stage that takes it."""
    taken = [
        (n, a.name) for n, s in enumerate(function.stages) for a in s.arguments if a.kind == "input"
    ]
    last = {name: number for number, name in taken}
    made = {name: number for number, stage in enumerate(function.stages) for name in stage.makes}
    for each in function.state:
        safe = each.holds != "other" or made.get(each.name, -1) == last.get(each.key)
        yield each if safe else each.replace(in_place=False)


def _in_place(function: StagedFunction, portable: dict[str, bytes]) -> StagedFunction:
    """With the programs that update a cache replaced by ones that reuse its memory."""
    from hloflow.ir.rewrite import edges

    function = function.replace(state=tuple(_where_safe(function)))
    keys: dict[object, str] = {}
    stages = []
    for stage in function.stages:
        updates = function.updates(stage)
        use = stage.program, tuple(updates.items())
        if updates and use not in keys:
            keys[use] = _edited(portable, stage.program, edges.donate, updates)
        stages.append(stage.replace(program=keys.get(use, stage.program)))
    return function.replace(stages=tuple(stages))
