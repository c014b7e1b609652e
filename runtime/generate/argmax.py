"""A program that picks each sequence's likeliest token, so that the logits stay on the device."""

import logging

import numpy as np

from hloflow.runtime import xla
from hloflow.runtime.executables import Executables
from hloflow.spec import dtypes
from hloflow.spec.dtypes import Array

logger = logging.getLogger("hloflow")

NOT_FINITE = -1
"""In place of a token, where the largest logit is NaN or infinite."""


def on_host(logits: Array) -> Array:
    """What `program` computes, along the last axis."""
    wide = logits.astype(np.float32, copy=False)
    return np.where(np.isfinite(wide.max(-1)), wide.argmax(-1), NOT_FINITE)


def checked(executables: Executables, logits: xla.Buffer) -> xla.Loaded | None:
    """`program` for logits like these, if it agrees with the host on them.

    It isn't part of a bundle, so no validation has run it on this device.
    """
    text = program(len(logits), logits.shape[-1], logits.dtype.name)
    loaded = executables.compiled("argmax", text, (*logits.devices(),))
    if np.array_equal(xla.to_host(loaded([logits])[0]), on_host(xla.to_host(logits))):
        return loaded
    logger.warning("the device didn't choose the likeliest token, so the host chooses tokens.")
    return None


def program(batch: int, vocabulary: int, dtype: str) -> bytes:
    """From one token's logits to its successor's ids. Of equal logits it takes the first."""
    given = f"tensor<{batch}x1x{vocabulary}x{dtypes.named(dtype).mlir}>"
    wide, ids, truths = (f"tensor<{batch}x1x{vocabulary}x{each}>" for each in ("f32", "i32", "i1"))
    top, token, truth = (f"tensor<{batch}x1x{each}>" for each in ("f32", "i32", "i1"))
    result = f"tensor<{batch}x1xi64>"
    return f"""func.func @main(%given: {given}) -> {result} {{
      %wide = stablehlo.convert %given : ({given}) -> {wide}
      %nan = stablehlo.compare NE, %wide, %wide : ({wide}, {wide}) -> {truths}
      %infinity = stablehlo.constant dense<0x7F800000> : {wide}
      %logits = stablehlo.select %nan, %infinity, %wide : {truths}, {wide}
      %lowest = stablehlo.constant dense<0xFF800000> : tensor<f32>
      %top = stablehlo.reduce(%logits init: %lowest) applies stablehlo.maximum
        across dimensions = [2] : ({wide}, tensor<f32>) -> {top}
      %tops = stablehlo.broadcast_in_dim %top, dims = [0, 1] : ({top}) -> {wide}
      %best = stablehlo.compare EQ, %logits, %tops : ({wide}, {wide}) -> {truths}
      %ids = stablehlo.iota dim = 2 : {ids}
      %ends = stablehlo.constant dense<{vocabulary}> : {ids}
      %tied = stablehlo.select %best, %ids, %ends : {truths}, {ids}
      %end = stablehlo.constant dense<{vocabulary}> : tensor<i32>
      %first = stablehlo.reduce(%tied init: %end) applies stablehlo.minimum
        across dimensions = [2] : ({ids}, tensor<i32>) -> {token}
      %finite = stablehlo.is_finite %top : ({top}) -> {truth}
      %none = stablehlo.constant dense<{NOT_FINITE}> : {token}
      %token = stablehlo.select %finite, %first, %none : {truth}, {token}
      %result = stablehlo.convert %token : ({token}) -> {result}
      return %result : {result}
    }}""".encode()
