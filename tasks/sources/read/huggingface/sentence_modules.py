"""What a sentence-transformers folder does after its transformer, read from its files."""

from __future__ import annotations

from typing import Any

from hloflow.spec.errors import InputError
from hloflow.spec.generation import ENCODER_FILES
from hloflow.storage.fs import files
from hloflow.storage.tensors.lazy import LazyTensor
from hloflow.tasks.base.locate import model_folder
from hloflow.tasks.base.locate.model_folder import CONFIG, MODULES, SENTENCE_SETTINGS
from hloflow.tasks.base.origin import EMBEDDING, SentencePipeline, SentenceStep
from hloflow.tasks.sources.read.huggingface.checkpoint import read_weights

ENCODER = "AutoModelForTextEncoding"
"""The library runs a model with no head, and of an encoder-decoder only the encoder."""

_SETTINGS = {
    "Pooling": (
        "pooling_mode",
        "embedding_dimension",
        "word_embedding_dimension",
        "include_prompt",
    ),
    "Dense": ("in_features", "out_features", "bias", "activation_function", "use_residual"),
    "LayerNorm": ("dimension",),
    "Normalize": (),
    "Dropout": ("dropout",),
}
_TRAINED = ("Dense", "LayerNorm")
_HIDDEN_STATE = {"method": "forward", "method_output_name": "last_hidden_state"}


def unsupported(folder: str, cause: str) -> InputError:
    return InputError(
        f"can't convert the sentence-transformers model in {folder}: {cause}",
        f"Convert it as a factory, or pass --leave-out {MODULES} for its transformer alone.",
    )


def _encoder_file(folder: str) -> tuple[str, str]:
    """The folder and the name of the transformer's settings, which needn't be there."""
    place = model_folder.listed_modules(folder)[0][1]
    return place, next((n for n in ENCODER_FILES if model_folder.has(place, n)), ENCODER_FILES[0])


def encoder_settings(folder: str) -> dict[str, Any]:
    """Those of the transformer, and the prompts that its texts get."""
    whole = model_folder.read_settings(folder, SENTENCE_SETTINGS)
    prompts = {name: whole.get(name) for name in ("prompts", "default_prompt_name")}
    return model_folder.read_settings(*_encoder_file(folder)) | prompts


def read_pipeline(folder: str) -> SentencePipeline | None:
    """None for a cross-encoder, which is its transformer and nothing more."""
    listed = model_folder.listed_modules(folder)
    if foreign := [kind for kind, _ in listed if not kind.startswith("sentence_transformers.")]:
        raise unsupported(folder, f"its module {foreign[0]} is code of its own")
    kinds = [kind.rpartition(".")[2] for kind, _ in listed]
    whole = model_folder.read_settings(folder, SENTENCE_SETTINGS)
    encoder = encoder_settings(folder)
    for name, value in encoder.items():
        if value and name.startswith(("model_", "config_")) and name.endswith("args"):
            raise unsupported(folder, f"{ENCODER_FILES[0]} loads it with {name} {value}")
    task = encoder.get("transformer_task", "feature-extraction")
    if kinds == ["Transformer"] and task == "sequence-classification":
        return None
    if unknown := [kind for kind in kinds[1:] if kind not in _SETTINGS]:
        raise unsupported(folder, f"its {unknown[0]} module isn't one of {', '.join(_SETTINGS)}")
    if kinds[:2] != ["Transformer", "Pooling"] or "Pooling" in kinds[2:]:
        raise unsupported(folder, f"it runs {', '.join(kinds)}, not a Transformer and one Pooling")
    text = (encoder.get("modality_config") or {}).get("text", _HIDDEN_STATE)
    if task != "feature-extraction" or any(text.get(k) != v for k, v in _HIDDEN_STATE.items()):
        raise unsupported(folder, "it doesn't pool the transformer's last hidden state")
    steps = [_step(folder, n, kinds[n], listed[n][1]) for n in range(1, len(kinds))]
    prompts = (whole.get("prompts") or {}).values()
    if not steps[0].settings.get("include_prompt", True) and any(prompts):
        raise unsupported(folder, "its pooling skips a prompt, whose length a bundle isn't told")
    return SentencePipeline(steps=tuple(steps), width=whole.get("truncate_dim"))


def _step(folder: str, number: int, kind: str, place: str) -> SentenceStep:
    bare = kind in ("Normalize", "Dropout")
    settings = (model_folder.read_settings if bare else model_folder.read_json)(place, CONFIG)
    for name, value in settings.items():
        usual = name.startswith("pooling_mode_") or (name.endswith("_name") and value == EMBEDDING)
        if name not in _SETTINGS[kind] and not usual and value is not None:
            raise unsupported(folder, f"its {kind} module sets {name} to {value}")
    return SentenceStep(name=f"{number}_{kind}", kind=kind, settings=settings)


def step_weights(folder: str, pipeline: SentencePipeline) -> dict[str, LazyTensor]:
    places = (place for _, place in model_folder.listed_modules(folder)[1:])
    return {
        f"{step.name}.{name}": tensor
        for step, place in zip(pipeline.steps, places, strict=True)
        if step.kind in _TRAINED
        for name, tensor in (read_weights(place, optional=False) or {}).items()
    }


def settings_files(folder: str) -> dict[str, bytes]:
    """For `assets/`. They list the prompts that a caller adds before tokenising."""
    urls = {
        SENTENCE_SETTINGS: files.join(folder, SENTENCE_SETTINGS),
        ENCODER_FILES[0]: files.join(*_encoder_file(folder)),
    }
    return {n: model_folder.read_text(url).encode() for n, url in urls.items() if files.stat(url)}
