"""`hloflow generate`. It needs only the runtime and `tokenizers`."""

from __future__ import annotations

import sys
import time
from typing import Annotated

import typer

from hloflow.cli.bundles import Key, NoExecutables, TargetName, open_bundle
from hloflow.cli.flags import BundlePath, command, flag
from hloflow.cli.output import Output, complain, printable
from hloflow.spec.errors import InputError
from hloflow.spec.options import parse


@command()
def generate(
    bundle: BundlePath,
    prompt: Annotated[list[str] | None, flag("TEXT", "The text to continue. Repeatable.")] = None,
    messages: Annotated[
        str | None, flag("FILE", "A chat to continue: a JSON list of roles and contents.")
    ] = None,
    max_new_tokens: Annotated[
        int | None, flag("N", "By default, as many as the context leaves room for.")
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
    target: TargetName = None,
    no_executables: NoExecutables = False,
    key: Key = None,
    json: bool = False,
) -> None:
    """Continue a text or a chat with a language model's bundle, greedily by default."""
    from hloflow.runtime.generate import session
    from hloflow.runtime.generate.sampling import Sampling
    from hloflow.runtime.generate.tokenizer import Text
    from hloflow.runtime.runner import LoadedBundle

    if bool(prompt) == bool(messages):
        raise InputError("generate needs either --prompt or --messages", "Pass one of them.")
    choice = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    sampling = parse(Sampling, {"max_new_tokens": max_new_tokens, "stop": stop, **choice})
    opened = open_bundle(bundle, key)
    session.require_generation(opened.manifest)
    writing = session.Writing(
        Text(opened), opened.manifest, _read(messages) if messages else prompt, chat, sampling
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
            "ended_by": own.ended_by,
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


def _read(path: str) -> object:
    import json

    from hloflow.storage.fs import files

    try:
        found = json.loads(files.read_bytes(files.absolute(path)))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} isn't JSON: {error}", "Save a list of messages in it.") from None
    return found.get("messages", found) if isinstance(found, dict) else found


def _show(text: str) -> None:
    shown, encoding = "\t".join(map(printable, text.split("\t"))), sys.stdout.encoding or "utf-8"
    print(shown.encode(encoding, "replace").decode(encoding), end="", flush=True)
