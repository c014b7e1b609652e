"""Our own pooling and projection for a sentence-transformers model, in a form that exports.

The reference runs that library's modules instead, so a misreading of its settings is caught.
"""

from __future__ import annotations

from typing import Any

import torch

from hloflow.tasks.base.origin import SentencePipeline, SentenceStep
from hloflow.tasks.sources.calling.arrays import Module, Tensor
from hloflow.tasks.sources.calling.transformers_model import add_embedding
from hloflow.tasks.sources.read.huggingface.sentence_modules import unsupported

_FLAGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
"""Each way to pool, and the flag that older releases saved for it, in the order of results."""


def attach(model: Module, pipeline: SentencePipeline, folder: str) -> None:
    pooling, *later = pipeline.steps
    flagged = [m for m, flag in _FLAGS.items() if pooling.settings.get(f"pooling_mode_{flag}")]
    named = pooling.settings.get("pooling_mode") or flagged or "mean"
    modes = [named] if isinstance(named, str) else named
    if unknown := [mode for mode in modes if mode not in _FLAGS]:
        raise unsupported(folder, f"it pools by {unknown[0]}")
    for step in later:
        try:
            with torch.device("meta"):
                model.add_module(step.name, _StepModule(step).to(model.dtype).eval())
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise unsupported(folder, f"{step.name} can't be built: {error!r}") from None

    def embed(hidden: Tensor, mask: Tensor) -> Tensor:
        pooled = [_pool(mode, hidden.float(), mask[..., None]) for mode in modes]
        embedding = torch.cat(pooled, -1).to(hidden.dtype)
        for step in later:
            embedding = getattr(model, step.name)(embedding)
        return embedding[..., : pipeline.width]

    add_embedding(model, embed)


def _pool(mode: str, hidden: Tensor, mask: Tensor) -> Tensor:
    if mode == "max":
        return torch.where(mask != 0, hidden, -torch.inf).amax(1)
    seen = mask.cumsum(1)
    if mode == "cls":
        mask = mask * (seen == 1)
    elif mode == "lasttoken":
        mask = mask * (seen == seen[:, -1:])
    elif mode == "weightedmean":  # By position, counted from the first real token.
        mask = mask * (seen > 0).cumsum(1)
    weights = mask.float()
    total = weights.sum(1).clamp(min=1e-9)
    return (hidden * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


class _StepModule(torch.nn.Module):  # type: ignore[misc]
    """A step after pooling. Its parts have the names under which the library saves them."""

    def __init__(self, step: SentenceStep) -> None:
        super().__init__()
        self.kind, settings = step.kind, step.settings
        if self.kind == "LayerNorm":
            self.norm = torch.nn.LayerNorm(settings["dimension"])
        if self.kind == "Dense":
            sizes = settings["in_features"], settings["out_features"]
            self.linear = torch.nn.Linear(*sizes, bias=settings.get("bias", True))
            self.activation_function = _activation(settings.get("activation_function"))
            self.residual = None
            if settings.get("use_residual"):
                same = sizes[0] == sizes[1]
                self.residual = torch.nn.Identity() if same else torch.nn.Linear(*sizes, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        if self.kind == "Dense":
            made = self.activation_function(self.linear(x))
            return made if self.residual is None else made + self.residual(x)
        if self.kind == "Normalize":
            length = x.float().square().sum(-1, keepdim=True).sqrt()
            return (x.float() / length.clamp(min=1e-12)).to(x.dtype)
        return self.norm(x) if self.kind == "LayerNorm" else x


def _activation(path: str | None) -> Module:
    """Only PyTorch's own are looked up, since the name comes with the checkpoint."""
    package, _, name = (path or "torch.nn.Tanh").rpartition(".")
    found: Any = getattr(torch.nn, name, None)
    if not f"{package}.".startswith("torch.nn.") or not isinstance(found, type):
        raise ValueError(f"{path} isn't an activation of torch.nn")
    return found()
