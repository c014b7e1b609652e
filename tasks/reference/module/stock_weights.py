"""A StableHLO source's weights as stock libraries read them, one at a time and in blocks."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterable, Iterator

import numpy as np

from hloflow.ir.scan import stock_constants
from hloflow.spec import digests, dtypes
from hloflow.spec.dtypes import Array
from hloflow.spec.errors import ValidationError
from hloflow.storage.checkpoints import stock_readers
from hloflow.storage.checkpoints.tensorflow import TensorFlowCheckpoint, fails_checksum
from hloflow.storage.formats.protobuf import Message
from hloflow.storage.fs import files
from hloflow.storage.tensors.encodings import SplatTensor
from hloflow.storage.tensors.lazy import InlineTensor, as_bytes
from hloflow.tasks.origin import Container, ModuleOrigin
from hloflow.tasks.read.stablehlo import saved_model
from hloflow.tasks.reference import memory


def blocks(origin: ModuleOrigin, name: str, fits_whole: bool) -> Iterable[Array] | None:
    """In the type that it was saved in. None where no library but ours can read the weight."""
    tensor = stock_readers.as_stored(origin.weights[name])
    if name in origin.lifted:
        return stock_constants.blocks(origin.payloads[origin.lifted[name]])
    if name in origin.bound and origin.checkpoint:
        return stock_readers.blocks(tensor, name)
    if name in origin.container.captured:
        return _captured(origin.container, name)
    if name in origin.bound:
        return _variable(origin.container, name, fits_whole or tensor.nbytes <= memory.PIECE_BYTES)
    # The rest are so small that the stock parser read them from the skeleton.
    element = dtypes.named(tensor.dtype).numpy
    if isinstance(tensor, SplatTensor):
        return [np.tile(np.frombuffer(tensor.element, element), tensor.nbytes // element.itemsize)]
    assert isinstance(tensor, InlineTensor)
    return [np.frombuffer(tensor.data, element)]


def _variable(source: Container, name: str, fits: bool) -> Iterator[Array]:
    """TensorFlow reads only whole, local variables. For others, the CRC that it saved speaks."""
    prefix, key = files.join(source.name, saved_model.VARIABLES), source.checkpoint_keys[name]
    if not fits or files.is_remote(prefix) or not importlib.util.find_spec("tensorflow"):
        element = dtypes.named(source.variables[name].dtype).numpy
        yield np.zeros(0, element)
        for block in TensorFlowCheckpoint(prefix).checked_blocks(key):
            yield np.frombuffer(block, element)
        return
    import tensorflow as tf

    try:
        yield np.asarray(tf.train.load_variable(prefix, key))
    except tf.errors.DataLossError:
        raise fails_checksum(key, prefix) from None


def _captured(source: Container, name: str) -> list[Array] | None:
    """A constant of TensorFlow's graph. The whole graph is under 2 GiB, and has no checksum."""
    proto = source.captured[name].read()
    if not importlib.util.find_spec("tensorflow"):
        raw = Message.of(proto).get(4).data()  # Plain bytes, which can at least be read again.
        return (
            [np.frombuffer(raw, dtypes.named(source.variables[name].dtype).numpy)] if raw else None
        )
    import tensorflow as tf
    from tensorflow.core.framework.tensor_pb2 import TensorProto

    return [tf.make_ndarray(TensorProto.FromString(proto))]


def check_other_constants(origin: ModuleOrigin) -> None:
    """Those that we decoded and that have no checksum in the bundle to be compared by.

    They stayed in the program, or were taken for copies of a weight.
    """
    weights = set(origin.lifted.values())
    for payload in (p for index, p in enumerate(origin.payloads) if index not in weights):
        theirs = digests.checksum(map(as_bytes, stock_constants.blocks(payload)))
        if payload.tensor.checksum() != theirs:
            where = f"the constant at byte {payload.written.offset}"
            raise ValidationError(
                f"validation failed at {where} of {origin.container.name}",
                "hloflow decodes it otherwise than MLIR's own parser does. Please report this.",
                status="failed",
                first_failure=where,
            )
