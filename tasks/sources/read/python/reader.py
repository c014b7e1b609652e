"""Reads a factory or a `.pt2` file, with the framework that its model belongs to."""

from __future__ import annotations

from hloflow.runtime import xla
from hloflow.runtime.targets.target import CPU
from hloflow.tasks.base.model import Model, ReadRequest
from hloflow.tasks.sources.calling.user_model import user_model


def read(request: ReadRequest) -> Model:
    xla.devices_of(CPU)  # Starts JAX our way, before the user's code can probe for accelerators.
    with user_model(request.source, request.options) as made:
        if made.is_torch:
            from hloflow.tasks.sources.read.python.torch_reader import read_module

            return read_module(made, request)
        from hloflow.tasks.sources.read.python.jax_reader import read_function

        return read_function(made, request)
