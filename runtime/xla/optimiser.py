"""XLA's hardware-independent passes, from StableHLO to StableHLO."""

from __future__ import annotations

import tempfile
from pathlib import Path

from hloflow.ir import edits, jax_internals, mlir
from hloflow.ir.mlir import Module
from hloflow.ir.rewrite import opaque_calls, tuples
from hloflow.runtime.targets.target import CPU
from hloflow.runtime.xla.compiler import XlaError, compile_as_written
from hloflow.spec.errors import InputError, first_line
from hloflow.storage.formats.protobuf import Message

_PASSES = "call-inliner,simplification,transpose-folding,cse,dce"
_STOP = "hloflow.stop"


def optimise(module: Module) -> Module:
    """An equivalent module, whose edge has lost its names. `module` is used up.

    XLA hands out only its final HLO, which is fused and laid out, so we take the dump that it
    writes after the last of our passes.
    """
    shields = opaque_calls.shield(module)
    _add_stop(module)
    with tempfile.TemporaryDirectory(prefix="hloflow-") as folder:
        cause = "it wrote no dump"
        try:
            compile_as_written(
                mlir.to_bytecode(module),
                CPU,
                xla_enable_hlo_passes_only=_PASSES,
                xla_dump_to=folder,
                xla_dump_hlo_pass_re="^cse$",
                xla_dump_hlo_as_proto=True,
            )
        except XlaError as error:
            cause = first_line(error)[:400]
        dumps = sorted(Path(folder).glob("*.after_cse.*.hlo.pb"))
        if not dumps:
            raise InputError(f"XLA can't optimise the program: {cause}", "Leave --optimize out.")
        hlo = Message.of(dumps[0].read_bytes()).get(1).data()
    optimised = mlir.parse(jax_internals.hlo_to_stablehlo(hlo))
    opaque_calls.restore(optimised, shields)
    main = mlir.main(optimised)
    for op in mlir.operations(mlir.body(main)):
        if op.name == "stablehlo.custom_call" and op.attributes["call_target_name"].value == _STOP:
            op.erase()
    tuples.flatten_signature(main)
    tuples.fold_tuples(main)
    mlir.run_passes(optimised, "cse,symbol-dce,strip-debuginfo")
    return optimised


def _add_stop(module: Module) -> None:
    """A call that no back end has, so that XLA gives up before it emits code for HLO that lacks
    the passes which its emitters rely on."""
    first = mlir.main_block(module).operations[0].operation
    call = edits.insert(first, "stablehlo.custom_call", [mlir.tensor_type("bool", ())], [])
    opaque_calls.make_opaque(call, _STOP, effect=True)
