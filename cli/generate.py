"""`hloflow generate`. It needs only the runtime and `tokenizers`."""

from __future__ import annotations

import json as json_format
import sys
import time
from typing import Annotated, Any

import typer

from hloflow.cli.bundles import Key, NoExecutables, TargetName, open_bundle
from hloflow.cli.flags import BundlePath, command, flag
from hloflow.cli.output import Output, complain, printable
from hloflow.spec.errors import InputError
from hloflow.spec.text_files import MOST_TYPED_BYTES, decode_text, one_value_each

_OTHER_NAMES = {"max_tokens": "max_new_tokens", "max_completion_tokens": "max_new_tokens"}
_NO_EFFECT = ("model", "id", "stream", "stream_options", "user", "metadata", "store")
_USUAL = {"n": 1, "frequency_penalty": 0, "presence_penalty": 0, "tool_choice": "auto"}
"""A chat's file may be a request to a chat server. These keys, and these values, change no text."""


@command()
def generate(
    bundle: BundlePath,
    prompt: Annotated[list[str] | None, flag("TEXT", "The text to continue. Repeatable.")] = None,
    messages: Annotated[
        str | None, flag("FILE", "A chat to continue, as JSON: its messages and any tools.")
    ] = None,
    max_new_tokens: Annotated[
        int | None, flag("N", "By default, the checkpoint's limit, or all that the context holds.")
    ] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Send the prompt as a message, by the chat template.")
    ] = False,
    temperature: Annotated[float | None, flag("X", "Sample, at this temperature.")] = None,
    top_k: Annotated[int | None, flag("N", "Sample among the N likeliest tokens.")] = None,
    top_p: Annotated[
        float | None, flag("X", "Sample among the likeliest tokens whose chances add up to X.")
    ] = None,
    seed: Annotated[int | None, flag("N", "Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, flag("TEXT", "End before this text. Repeatable.")] = None,
    logprobs: Annotated[
        int | None, flag("N", "With --json: each token's log-probability, and N alternatives.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="NAME=VALUE",
            help="A generation setting or a chat template's variable: JSON, or else text. "
            "Repeatable.",
        ),
    ] = None,
    target: TargetName = None,
    no_executables: NoExecutables = False,
    key: Key = None,
    json: bool = False,
) -> None:
    """Continue a text or a chat with a language model's bundle, greedily by default."""
    from hloflow.runtime.generate import session
    from hloflow.runtime.generate.tokenizer import Text
    from hloflow.runtime.runner import LoadedBundle

    if bool(prompt) == bool(messages):
        raise InputError("generate needs either --prompt or --messages", "Pass one of them.")
    if logprobs is not None and not json:
        raise InputError("--logprobs needs --json")
    choice = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    flags = {"max_new_tokens": max_new_tokens, "stop": stop or None, **choice}
    pairs = [(name, value) for name, value in flags.items() if value is not None]
    given = one_value_each("the command", [*pairs, *map(_setting, settings or ())])
    asked, from_file = _read(messages) if messages else (prompt, {})
    opened = open_bundle(bundle, key).for_serving()
    session.require_generation(opened.manifest)
    writing = session.Generation(
        Text(opened), opened.manifest, asked, chat, from_file | given, logprobs
    )
    loaded = LoadedBundle(opened, target=target, executables=not no_executables)
    if not loaded.resident:
        complain("warning: the weights don't fit in memory, so every token reads them again.")

    written, times, streams = [""] * len(writing.texts), [], not json and not writing.texts[1:]
    for number, piece in writing.pieces(loaded):
        written[number] += piece
        times.append(time.perf_counter())
        if streams:
            _show(piece)
    if not json and not streams:
        _show("\n\n".join(f"[{number}] {text}" for number, text in enumerate(written, 1)))
    results = [
        {
            "text": text,
            "tokens": own.tokens,
            "prompt_tokens": len(own.prompt),
            "completion_tokens": len(own.tokens),
            "ended_by": own.ended_by,
            "finish_reason": own.finish_reason,
            "logprobs": None if logprobs is None else [each._asdict() for each in own.logprobs],
        }
        for text, own in zip(written, writing.texts, strict=True)
    ]
    document = {
        **({"results": results} if results[1:] else results[0]),
        "tokens_per_second": (len(times) - 1) / (times[-1] - times[0]) if times[1:] else None,
        "target": loaded.target,
    }
    Output(document, []).show(json)
    if any(own.ended_by == "seq_len" for own in writing.texts):
        complain("warning: the text ends here because the bundle's --seq-len is used up.")


def _setting(words: str) -> tuple[str, Any]:
    name, equals, value = words.partition("=")
    if not (name and equals):
        raise InputError(f"--set can't be {words}", "Write it like enable_thinking=false.")
    # As text, Python's False would be true to a template.
    spelled = {"true": "true", "false": "false", "none": "null"}.get(value.lower(), value)
    try:
        return name, json_format.loads(spelled)
    except (ValueError, RecursionError):
        return name, value


def _read(path: str) -> tuple[object, dict[str, Any]]:
    """A file's messages, and the settings that stand beside them."""
    from hloflow.storage.fs import files

    data = files.read_limited(files.absolute(path), MOST_TYPED_BYTES, "--messages")
    text = decode_text(data, path)
    try:
        found = json_format.loads(text, object_pairs_hook=lambda p: one_value_each(path, p))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} isn't JSON: {error}", "Save a list of messages in it.") from None
    if not isinstance(found, dict) or "messages" not in found:
        return found, {}
    inner = found.pop("chat_template_kwargs", None) or {}
    if not isinstance(inner, dict):
        raise InputError(
            f"chat_template_kwargs in {path} isn't an object",
            'Write it like {"enable_thinking": false}.',
        )
    messages = found.pop("messages")
    pairs: list[tuple[Any, Any]] = [
        (_OTHER_NAMES.get(name, name), value)
        for name, value in found.items()
        if name not in _NO_EFFECT and value not in (None, _USUAL.get(name))
    ]
    return messages, one_value_each(path, [*pairs, *inner.items()])


def _show(text: str) -> None:
    shown, encoding = "\t".join(map(printable, text.split("\t"))), sys.stdout.encoding or "utf-8"
    print(shown.encode(encoding, "replace").decode(encoding), end="", flush=True)
