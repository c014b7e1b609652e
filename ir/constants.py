"""Constants' values, in and out of MLIR, and the op that stands for one still in its file.

Values travel as text, because the bindings' buffers lack half of the element types.
"""

from __future__ import annotations

import math
import re

from jaxlib.mlir import ir

from hloflow.ir import edits, mlir
from hloflow.ir.mlir import Op
from hloflow.ir.scan import stock_constants
from hloflow.ir.scan.skeleton import literal, type_text
from hloflow.spec import digests, dtypes
from hloflow.storage.tensors.encodings import SplatTensor
from hloflow.storage.tensors.lazy import InlineTensor, LazyTensor, as_bytes

CONSTANT = "stablehlo.constant"
CONSTANTS = (CONSTANT, "vhlo.constant_v1", "mhlo.constant", "chlo.constant")

_PLACEHOLDER = "hloflow.payload."
_VALUE = re.compile(r"dense<([^>]*)> : tensor<((?:\d+x)*)(complex<\w+>|\w+)>")
_VHLO_CALL = """{{api_version = #vhlo<api_version_v1 API_VERSION_ORIGINAL>,
    backend_config = #vhlo.string_v1<"">, call_target_name = #vhlo.string_v1<"{}">,
    called_computations = #vhlo.array_v1<[]>, has_side_effect = #vhlo.bool_v1<false>,
    operand_layouts = #vhlo.array_v1<[]>, output_operand_aliases = #vhlo.array_v1<[]>,
    result_layouts = #vhlo.array_v1<[]>}}"""


def text_of(op: Op) -> str:
    """One op as text. Printing it in place would first number every value of its function."""
    copy = op.clone(ip=False).operation
    return str(copy.get_asm(use_local_scope=True, assume_verified=True))


def value_of(constant: Op) -> LazyTensor | None:
    """A constant's data, as the stock parser reads it; None if its type isn't one of ours."""
    found = _VALUE.search(text_of(constant))
    dtype = dtypes.BY_MLIR.get(found[3]) if found else None
    if not found or not dtype:
        return None
    shape = tuple(map(int, found[2].split("x")[:-1]))
    if found[1].startswith('"'):
        data = bytes(as_bytes(stock_constants.from_hex(found[1][3:-1].encode(), dtype)))
    else:
        data = bytes(as_bytes(stock_constants.from_numbers(found[1].encode(), dtype)))
    if len(data) == dtype.itemsize and math.prod(shape) > 1:
        return SplatTensor(dtype.name, shape, data)
    return InlineTensor(dtype.name, shape, digests.digest(data), data)


def insert_constant(before: Op, value: str) -> Op:
    """A constant whose value and type are given as text."""
    holder = ir.Module.parse(f"%0 = {CONSTANT} {value}")
    made = mlir.operations(holder.body)[0].clone(ip=ir.InsertionPoint(before)).operation
    made.location = before.location
    return made


def set_aside(constant: Op, payload: int) -> None:
    """Replace a constant by a placeholder, which no pass can fold or look into."""
    target = f"{_PLACEHOLDER}{payload}"
    if constant.name.startswith("vhlo."):
        name = "vhlo.custom_call_v1"
        attributes = {a.name: a.attr for a in ir.Attribute.parse(_VHLO_CALL.format(target))}
    else:
        name, attributes = "stablehlo.custom_call", {"call_target_name": ir.StringAttr.get(target)}
    made = edits.insert(constant, name, [constant.result.type], [], **attributes)
    edits.replace(constant, made.results)


def payload_of(op: Op) -> int | None:
    """The payload that `op` is the placeholder of."""
    index = mlir.call_target(op).partition(_PLACEHOLDER)[2]
    return int(index) if index.isdecimal() else None


def insert_tensor(before: Op, tensor: LazyTensor) -> Op:
    """A constant that holds the tensor's values."""
    return insert_constant(before, f"{literal(tensor)} : {type_text(tensor.dtype, tensor.shape)}")


def replace_by_tensor(op: Op, tensor: LazyTensor) -> None:
    edits.replace(op, insert_tensor(op, tensor).results)
