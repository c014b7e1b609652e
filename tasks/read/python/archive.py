"""A `.pt2` file that `torch.export.save` wrote, as a module and its example inputs."""

from __future__ import annotations

from typing import Any

from hloflow.spec.errors import HloflowError, InputError, missing_extra
from hloflow.spec.options import Options
from hloflow.storage.formats.safetensors_format import refuse_lfs_pointer
from hloflow.storage.fs import files
from hloflow.tasks.read.python.made import Arguments

_SAVE = "Save it again with torch.export.save(torch.export.export(model, example_inputs), path)."


def load(url: str, options: Options) -> tuple[Any, Any]:
    try:
        import torch
    except ModuleNotFoundError:
        raise missing_extra("torch", "Reading a .pt2 file") from None
    from hloflow.tasks.read.python.archive_screen import refuse_code

    refuse_lfs_pointer(url, files.read_bytes(url, 0, 32))
    try:
        with files.open_read(url) as stream:
            if not options.trust_remote_code:
                refuse_code(stream, url)
            stream.seek(0)
            program = torch.export.load(stream)
        # The guards are Python text from the file; its shapes are checked without them.
        module = program.module(check_guards=False)
    except (HloflowError, MemoryError):
        raise
    except Exception as error:  # A damaged archive can fail anywhere in PyTorch's loader.
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0][:200]
        raise InputError(f"PyTorch {torch.__version__} can't load {url}: {cause}", _SAVE) from None
    if not program.example_inputs:
        raise InputError(f"{url} has no example inputs", _SAVE)
    args, kwargs = program.example_inputs
    signature = program.module_call_graph[0].signature
    names = list(getattr(signature, "forward_arg_names", None) or ())[: len(args)]
    if len(names) < len(args) or kwargs.keys() & names:
        names = [f"arg{index}" for index in range(len(args))]
    return module, Arguments({**dict(zip(names, args, strict=True)), **kwargs}, len(args))
