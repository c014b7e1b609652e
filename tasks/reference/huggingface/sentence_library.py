"""sentence-transformers' own modules, after the model that transformers loaded."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from hloflow.spec.errors import missing_extra
from hloflow.storage.fs import files
from hloflow.tasks.locate.model_folder import CONFIG, listed_modules, read_text, weights_entry
from hloflow.tasks.origin import SentencePipeline
from hloflow.tasks.read.huggingface.sentence_head import add_embedding
from hloflow.tasks.read.huggingface.sentence_modules import EMBEDDING
from hloflow.tasks.read.torch.arrays import Tensor
from hloflow.tasks.read.torch.layers import Module
from hloflow.tasks.reference.huggingface.deferred import Deferred


def attach_library(
    model: Module,
    pipeline: SentencePipeline,
    folder: str,
    scratch: Path,
    open_deferred: Callable[[str, str], dict[str, Deferred]],
) -> None:
    """`open_deferred` takes a file and a prefix for its keys."""
    try:
        from sentence_transformers.util import import_from_string, truncate_embeddings
    except ModuleNotFoundError:
        raise missing_extra("torch", "Validating a sentence-transformers model") from None

    for step, (kind, place) in zip(pipeline.steps, listed_modules(folder)[1:], strict=True):
        (copy := scratch / step.name).mkdir()
        if files.stat(config := files.join(place, CONFIG)):
            (copy / CONFIG).write_text(read_text(config), "utf-8")
        if entry := weights_entry(place):
            (copy / entry.url.rpartition("/")[2]).write_bytes(files.read_bytes(entry.url))
        module = import_from_string(kind).load(str(copy), local_files_only=True).eval()
        # Deferred like the transformer's, so that they are cast and widened in the same way.
        for name, tensor in open_deferred(entry.url, f"{step.name}.").items() if entry else ():
            path, _, leaf = name.removeprefix(f"{step.name}.").rpartition(".")
            module.get_submodule(path)._parameters[leaf] = tensor.to(model.dtype)
        model.add_module(step.name, module)

    def embed(hidden: Tensor, mask: Tensor) -> Tensor:
        features: dict[str, Any] = {"token_embeddings": hidden, "attention_mask": mask}
        for step in pipeline.steps:
            features = getattr(model, step.name)(features)
        return truncate_embeddings(features[EMBEDDING], pipeline.width)

    add_embedding(model, embed)
