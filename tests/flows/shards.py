"""A job of many shards, and ways to see how far its command has got."""

import contextlib

import psutil

LAYERS, WIDTH = 12, 2048
SHARD_BYTES = 4 * WIDTH * WIDTH


def module(layers, rows, columns):
    vector, matrix = f"tensor<1x{rows}xf32>", f"tensor<{rows}x{columns}xf32>"
    result = f"tensor<1x{columns}xf32>"
    weights = "".join(f', %w{n}: {matrix} loc("w{n}")' for n in range(layers))
    body = "".join(
        f"%x{n + 1} = stablehlo.dot %x{n}, %w{n} : ({vector}, {matrix}) -> {result}\n"
        for n in range(layers)
    )
    head = f'func.func @main(%x0: {vector} loc("x"){weights}) -> {result}'
    return f"{head} {{\n{body}return %x{layers} : {result}\n}}"


def receipts(dest):
    return [path for path in dest.glob(".hloflow/receipts/*") if not path.name.startswith(".")]


def named(running, word):
    """The command's living processes that have this word in their command line."""
    found = []
    for process in running.family():
        with contextlib.suppress(psutil.Error):
            found += [process] * (word in " ".join(process.cmdline()))
    return found
