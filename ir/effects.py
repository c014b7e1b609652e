"""Finding a module's side effects."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from jaxlib.mlir import ir

from hloflow.ir import graph, mlir
from hloflow.ir.mlir import Module, Op, Type, Value, callees, is_token
from hloflow.spec.signature import Effect, StagedEffect, TensorSpec
from hloflow.spec.wiring import StagedFunction

PYTHON_CALLBACK = re.compile(r"xla_\w*python_\w+_callback")

_TRANSFERS = graph.op_names("send recv infeed outfeed")
_TO_AND_FROM_HOST = (2, 3)
# Custom calls that a compiler or its runtime provides, and that may claim side effects.
_COMPILERS_OWN = re.compile(
    r"shape_assertion|Sharding|SPMD\w+|annotate_device_placement|MoveTo\w+|AllocateBuffer|Pin"
    r"|Unpin|CreateBuffer|tpu_custom_call|mosaic_gpu\w*|triton_kernel_call\w*"
    r"|(xla\.|mhlo\.|stablehlo\.|__gpu\$|__cu|__xla|lapack_|cusolver_|hipsolver_).*"
)


def leaves(types: Iterable[Type]) -> Iterator[Type]:
    for each in types:
        yield from leaves(mlir.members(each)) if mlir.is_tuple(each) else [each]


def _specs(prefix: str, values: Iterable[Value]) -> tuple[TensorSpec, ...]:
    data = (leaf for leaf in leaves(value.type for value in values) if not is_token(leaf))
    return tuple(mlir.spec_of(f"{prefix}{n}", leaf) for n, leaf in enumerate(data))


def _entry(op: Op, dictionary: str, key: str) -> Any:
    found = op.attributes[dictionary] if dictionary in op.attributes else None  # noqa: SIM401
    return found[key].value if isinstance(found, ir.DictAttr) and key in found else None


def effect_of(op: Op) -> Effect | None:
    kind, channel, host = op.name.removeprefix("stablehlo."), None, True
    if op.name == mlir.CUSTOM_CALL:
        name = target = mlir.call_target(op)
        if PYTHON_CALLBACK.fullmatch(target):
            indices = (_entry(op, f"{p}backend_config", "index") for p in ("mhlo.", ""))
            channel = next((index for index in indices if index is not None), None)
            name = name if channel is None else f"callback{channel}"
        elif graph.has_effect(op):
            host = not _COMPILERS_OWN.fullmatch(target)
        else:
            return None
    elif op.name in _TRANSFERS:
        name, target = kind, _entry(op, "mhlo.frontend_attributes", "_xla_host_transfer_rendezvous")
        if "channel_handle" in op.attributes:
            handle = str(op.attributes["channel_handle"])
            channel, direction = map(int, re.findall(r"-?\d+", handle))
            name = f"{kind}:{channel}"
            host = bool(mlir.attribute(op, "is_host_transfer")) or direction in _TO_AND_FROM_HOST
    else:
        return None
    takes, gives = (_specs("arg", op.operands), _specs("out", op.results)) if host else ((), ())
    return Effect(
        op=kind, name=name, channel=channel, target=target, host=host, takes=takes, gives=gives
    )


def in_order(module: Module) -> list[Effect]:
    """The effects that `main` reaches, as written: a loop's once, and those of every branch."""
    functions = mlir.functions(module)
    known: dict[str, list[Effect]] = {}

    def within(name: str) -> list[Effect]:
        if name not in known:
            found = known.setdefault(name, [])
            for op in mlir.walk(functions[name]):
                found += filter(None, [effect_of(op)])
                found += (effect for callee in callees(op) for effect in within(callee))
        return known[name]

    return within(mlir.ENTRY)


def of_stages(
    functions: Mapping[str, StagedFunction], programs: Mapping[str, bytes]
) -> tuple[StagedEffect, ...]:
    with mlir.context():
        found = {k: in_order(mlir.parse(p)) for k, p in programs.items() if may_have_effects(p)}
    return tuple(
        StagedEffect(function=name, stage=stage.name, **dict(effect))
        for name, function in functions.items()
        for stage in function.stages
        for effect in found.get(stage.program, ())
    )


def may_have_effects(program: bytes) -> bool:
    """Text and bytecode both keep ops' names as they are, so most programs needn't be walked."""
    return any(word in program for word in (b"custom_call", b"send", b"recv", b"feed"))
