"""A mixture of experts with static shapes: every expert is computed for every token.

transformers' own loop over the chosen experts can't be traced, and its batched form copies an
expert's weights for each token. As a program is compiled, `ir/rewrite/routing.py`
recognises this form, and the experts that no token chose are left out.
"""

from __future__ import annotations

import torch
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from hloflow.tasks.sources.calling.arrays import Module, Tensor
from hloflow.tasks.sources.read.torch.exporter import define_op

DENSE = "hloflow_dense"


def _expert_linear(x: Tensor, weights: Tensor, transposed: bool) -> Tensor:
    return torch.matmul(x, weights if transposed else weights.mT)


# One op for all experts keeps the graph small, and lets the lowering use per-expert weights as
# they are stored.
_SIGNATURE = "expert_linear(Tensor x, Tensor weights, bool transposed) -> Tensor"
expert_linear = define_op(_SIGNATURE, _expert_linear)


def _project(experts: Module, name: str, x: Tensor) -> Tensor:
    projected = expert_linear(x, getattr(experts, name), experts.is_transposed)
    return projected + getattr(experts, f"{name}_bias")[:, None] if experts.has_bias else projected


def _outputs(experts: Module, tokens: Tensor) -> Tensor:
    if experts.has_gate:
        hidden = experts._apply_gate(_project(experts, "gate_up_proj", tokens))
    else:
        hidden = experts.act_fn(_project(experts, "up_proj", tokens))
    return _project(experts, "down_proj", hidden)


def _dense(experts: Module, tokens: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    if getattr(experts, "has_post_expert_norm", False):  # transformers 5.17 has no such models.
        # The norm takes a row for each choice, so each is a token that chose one expert.
        outputs = _outputs(experts, tokens.repeat_interleave(top_k_index.shape[1], 0))
        rows = sum_of_chosen(outputs, top_k_index.reshape(-1, 1))
        rows = experts._apply_post_expert_norm(rows, top_k_index.flatten())
        shared = rows.unflatten(0, top_k_index.shape) * top_k_weights[..., None]
        return shared.sum(1).to(tokens.dtype)
    outputs = _outputs(experts, tokens)
    chosen = top_k_index == torch.arange(len(outputs))[:, None, None]
    shares = (chosen * top_k_weights).sum(-1, keepdim=True)
    return sum_of_chosen(outputs * shares, top_k_index).to(tokens.dtype)


def sum_of_chosen(outputs: Tensor, choices: Tensor) -> Tensor:
    """Over the experts, of experts x tokens x features. `choices` has a row for each token."""
    chosen = choices == torch.arange(len(outputs))[:, None, None]
    # An expert may overflow on a token that isn't its own, and zero times infinity is NaN.
    return torch.where(chosen.any(-1, keepdim=True), outputs, 0).sum(0)


ALL_EXPERTS_FUNCTIONS.register(DENSE, _dense)


def are_experts(module: Module) -> bool:
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


def has_experts(model: Module) -> bool:
    return any(map(are_experts, model.modules()))
