"""The tokenizer that an export's description names."""

from __future__ import annotations

import json
from dataclasses import replace

from hloflow.spec.errors import InputError
from hloflow.spec.generation import TOKENIZER, TOKENS, Tokens
from hloflow.storage import hub
from hloflow.tasks.base.locate import exports, model_folder
from hloflow.tasks.base.model import Model, ReadRequest
from hloflow.tasks.sources.read.huggingface.tokenizer_files import text_assets


def with_tokenizer(model: Model, url: str, request: ReadRequest) -> Model:
    """`url` is the description's."""
    description = exports.read_description(url)
    if not description.tokenizer or request.weightless:
        return model
    folder = exports.tokenizer_place(url, description.tokenizer)
    folder = hub.resolve(folder) if hub.is_name(folder) else folder
    folders = model_folder.ModelFolders(
        (folder,), folder, folder, None, None, request.options.trust_remote_code
    )
    config = model_folder.read_settings(folder, model_folder.CONFIG)
    assets, notes = text_assets(folders, config, request, needed=True)
    if TOKENIZER not in assets:
        raise InputError(f"{folder} has no tokenizer that a bundle can carry", *notes)
    tokens, described = (
        Tokens.model_validate_json(assets.get(TOKENS, b"{}")),
        json.loads(assets[TOKENIZER]),
    )
    added = {each["content"]: each["id"] for each in described.get("added_tokens") or ()}
    end = [added[name]] if (name := tokens.special.get("eos_token")) in added else []
    tokens = tokens.replace(stop=tuple(description.stop or tokens.stop or end))
    return replace(model, assets={**assets, TOKENS: tokens.model_dump_json(indent=1).encode()})
