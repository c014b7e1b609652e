"""`hloflow generate`. It needs only the runtime and `tokenizers`."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from typing import Annotated

import typer

from hloflow.cli.bundles import NoExecutables, TargetName
from hloflow.cli.flags import BundlePath, command
from hloflow.cli.output import Output, complain, printable


@command()
def generate(
    bundle: BundlePath,
    prompt: Annotated[str, typer.Option(metavar="TEXT", help="The text to continue.")],
    max_new_tokens: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, help="By default, as many as --seq-len leaves room for."),
    ] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Send the prompt as a message, by the chat template.")
    ] = False,
    target: TargetName = None,
    no_executables: NoExecutables = False,
    json: bool = False,
) -> None:
    """Continue a text with a language model's bundle, greedily."""
    from hloflow.runtime.generate import session
    from hloflow.runtime.generate.tokenizer import Text
    from hloflow.runtime.runner import LoadedBundle
    from hloflow.storage.bundle.reader import Bundle

    opened = Bundle.open(bundle)
    session.require_generation(opened.manifest)
    text = Text(opened)
    ids = text.encode(prompt, chat=chat)
    session.room_after(opened.manifest, len(ids), max_new_tokens)
    loaded = LoadedBundle(opened, target=target, executables=not no_executables)
    if not loaded.resident:
        complain("warning: the weights don't fit in memory, so every token reads them again.")
    tokens: list[int] = []
    times: list[float] = []

    def recorded() -> Iterator[int]:
        for token in session.greedy(loaded, ids, max_new_tokens, text.stop):
            tokens.append(token)
            times.append(time.perf_counter())
            yield token

    pieces = []
    for piece in text.pieces(recorded(), after=() if chat else ids):
        pieces.append(piece)
        if not json:
            shown = "\t".join(map(printable, piece.split("\t")))
            encoding = sys.stdout.encoding or "utf-8"
            print(shown.encode(encoding, "replace").decode(encoding), end="", flush=True)
    stopped = bool(tokens) and tokens[-1] in text.stop
    reason = "stop" if stopped else "seq_len" if max_new_tokens is None else "max_new_tokens"
    document = {
        "text": "".join(pieces),
        "tokens": tokens,
        "prompt_tokens": len(ids),
        "ended_by": reason,
        "tokens_per_second": (len(times) - 1) / (times[-1] - times[0]) if times[1:] else None,
        "target": loaded.target,
    }
    Output(document, []).show(json)
    if reason == "seq_len":
        complain("warning: the text ends here because the bundle's --seq-len is used up.")
