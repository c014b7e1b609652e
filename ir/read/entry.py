"""Making a module's entry function its one public `main`, callable with plain tensors."""

from __future__ import annotations

from collections.abc import Collection

from jaxlib.mlir import ir

from hloflow.ir import constants, edits, mlir, scalars
from hloflow.ir.mlir import Module, Op, Value, callees
from hloflow.spec.errors import InputError, did_you_mean, some

_DONATIONS = ("tf.aliasing_output", "jax.buffer_donor")
_PUBLIC = (None, "public")


def choose_entries(module: Module, wanted: str | None, name: str) -> list[str]:
    """The one `wanted`, or else `main` and each other public function that nothing calls."""
    defined = {key: op for key, op in mlir.functions(module).items() if len(op.regions[0].blocks)}
    if not defined:
        raise InputError(f"{name} defines no function", "Export a module with a func.func in it.")
    if wanted:
        wanted = wanted.removeprefix("@")
        if wanted in defined:
            return [wanted]
        raise InputError(
            f"{name} has no function {wanted}; it has {some(defined, 10)}",
            did_you_mean(wanted, defined) or "Name one of them with --entry.",
        )
    public = (k for k, op in defined.items() if mlir.attribute(op, "sym_visibility") in _PUBLIC)
    candidates = list(public) or ([mlir.ENTRY] if mlir.ENTRY in defined else list(defined))
    if len(candidates) > 1:
        used = {callee for op in mlir.walk(module.operation) for callee in callees(op)}
        candidates = [key for key in candidates if key not in used] or candidates
    return list(dict.fromkeys([mlir.ENTRY] * (mlir.ENTRY in defined) + candidates))


def donations(function: Op) -> dict[int, int]:
    """For each donated argument, the result that takes over its memory.

    Where the source left that to XLA, it is the first free result of the argument's type.
    """
    types, listed = mlir.signature(function), edits.argument_attributes(function)
    found = {n: own[_DONATIONS[0]].value for n, own in enumerate(listed) if _DONATIONS[0] in own}
    for position in (n for n, own in enumerate(listed) if str(own.get(_DONATIONS[1])) == "true"):
        free = (n for n, kind in enumerate(types.results) if kind == types.inputs[position])
        if (result := next((n for n in free if n not in found.values()), None)) is not None:
            found[position] = result
    tupled = any(isinstance(kind, ir.TupleType) for kind in (*types.inputs, *types.results))
    return {} if tupled else found


def make_main(module: Module, entry: str, name: str) -> Op:
    """Rename `entry` to `main`, and drop the functions that it never reaches."""
    functions = mlir.functions(module)
    for key, function in functions.items():
        visibility = "public" if key == entry else "private"
        function.attributes["sym_visibility"] = ir.StringAttr.get(visibility)
    if entry != mlir.ENTRY:
        if mlir.ENTRY in functions:
            edits.rename(module, functions[mlir.ENTRY], max(functions, key=len) + "_main")
        edits.rename(module, functions[entry], mlir.ENTRY)
    mlir.run_passes(module, "symbol-dce")
    for key, function in mlir.functions(module).items():
        if len(function.regions[0].blocks) != 1:
            cause = "branches between blocks" if len(function.regions[0].blocks) else "has no body"
            raise InputError(
                f"the function {key} of {name} {cause}, so it isn't StableHLO that XLA runs",
                "Export one whole module, with stablehlo.if and stablehlo.while for control flow.",
            )
        _end_with_return(function, key, name)
    main = functions[entry]
    # The caller's buffers are never donated, and stages have other results to alias.
    attributes = [
        {key: value for key, value in listed.items() if key not in _DONATIONS}
        for listed in edits.argument_attributes(main)
    ]
    edits.refresh_signature(main, attributes)
    return main


def _end_with_return(function: Op, key: str, name: str) -> None:
    """Elixir Nx ends its functions with `stablehlo.return`, whose types nothing verifies."""
    last = edits.terminator(mlir.body(function))
    if last.name == "func.return":
        return
    declared = list(mlir.signature(function).results)
    if last.name != "stablehlo.return" or [value.type for value in last.operands] != declared:
        raise InputError(
            f"the function {key} of {name} doesn't return what its type says",
            "Correct its last line, or export it again.",
        )
    edits.set_returned(mlir.body(function), last.operands)


def is_handed_through(result: Value, argument: Value) -> bool:
    """Whether a result is that argument, with at most a sharding put on it."""
    while (op := edits.producer(result)) is not None:
        if (mlir.call_target(op) or op.name) not in ("Sharding", "sdy.sharding_constraint"):
            return False
        result = op.operands[0]
    return bool(result == argument)


def drop_results(main: Op, positions: Collection[int]) -> None:
    if not positions:
        return
    last = edits.terminator(mlir.body(main))
    results = enumerate(zip(last.operands, edits.result_attributes(main), strict=True))
    kept = [result for position, result in results if position not in positions]
    edits.set_returned(mlir.body(main), (value for value, _ in kept))
    edits.refresh_signature(main, results=[attributes for _, attributes in kept])


def takes_platform_index(main: Op) -> bool:
    first = next(iter(edits.argument_attributes(main)), {})
    return "_platform_index" in str(first.get("jax.global_constant"))


def fix_platform(main: Op, index: int, name: str) -> None:
    """Replace the first argument of a module that was exported for several platforms."""
    block = mlir.body(main)
    attributes = edits.argument_attributes(main)
    if not attributes or not scalars.is_integer_scalar(block.arguments[0].type):
        raise InputError(
            f"{name} is for several platforms, but its module takes no platform index",
            "Export it again.",
        )
    argument = block.arguments[0]
    first = block.operations[0].operation
    constant = constants.insert_constant(first, f"dense<{index}> : {argument.type}")
    argument.replace_all_uses_with(constant.result)
    block.erase_argument(0)
    edits.refresh_signature(main, attributes[1:])
