"""AWQ multiplies a layer's columns by some numbers, and divides that layer's input by them.

Most models have a weight in front that can take the division. Where an activation function is in
front, as in Falcon, MPT, BLOOM, GPT-NeoX and StarCoder2, the checkpoint holds the divisors.
"""

from __future__ import annotations

from collections.abc import Mapping

from hloflow.tasks.sources.calling.arrays import Module, Tensor

_ENDING = ".scales"


def scale_activations(model: Module, tensors: Mapping[str, Tensor]) -> None:
    """Give each activation function the divisors that are under its name, if there are any."""
    modules = dict(model.named_modules())
    for key, scales in tensors.items():
        path = key.removesuffix(_ENDING)
        module = modules.get(path, modules.get(f"{model.base_model_prefix}.{path}"))
        if path != key and scales.ndim == 1 and module is not None and not module.state_dict():
            module._parameters["scales"] = scales.to(model.dtype)
            module.register_forward_hook(lambda own, _, activated: activated / own.scales)
