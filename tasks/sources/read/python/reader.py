"""Reads a factory or a `.pt2` file, with the framework that its model belongs to."""

from __future__ import annotations

import functools
from dataclasses import replace

from hloflow.runtime import xla
from hloflow.runtime.targets.target import CPU
from hloflow.spec.errors import InputError
from hloflow.tasks.base.model import Model, ReadRequest
from hloflow.tasks.sources.calling.user_model import UserModel, chosen_functions, user_models
from hloflow.tasks.sources.read.several.functions import chosen, read_functions


def read(request: ReadRequest) -> Model:
    xla.devices_of(CPU)  # Starts JAX our way, before the user's code can probe for accelerators.
    with user_models(request.source, request.options) as made:
        wanted = chosen_functions(request.options)
        if wanted and "" in made:
            raise InputError(
                f"--entry names {wanted}, and {made[''].name} returns one model",
                "Leave --entry out, or return a dict of models by name.",
            )
        names = chosen(made, wanted, request.source)
        return read_functions({n: functools.partial(_read, n, made[n]) for n in names}, request)


def _read(name: str, made: UserModel, request: ReadRequest) -> Model:
    if name:  # Its reference makes only this one.
        request = replace(request, options=request.options.replace(entry=made.name))
    if made.is_torch:
        from hloflow.tasks.sources.read.python.torch_reader import read_module

        return read_module(made, request)
    from hloflow.tasks.sources.read.python.jax_reader import read_function

    return read_function(made, request)
