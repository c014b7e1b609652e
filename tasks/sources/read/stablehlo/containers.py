"""Telling sources apart by their content, and finding the module in each."""

from __future__ import annotations

import codecs
import gzip
import itertools
import os
import re
import zlib
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager

from hloflow.ir.scan.bytecode_format import MAGIC
from hloflow.spec import digests
from hloflow.spec.errors import InputError, some
from hloflow.storage.checkpoints import distributed
from hloflow.storage.formats.safetensors_format import refuse_lfs_pointer
from hloflow.storage.fs import files
from hloflow.storage.fs.backend import FileInfo
from hloflow.storage.fs.byte_ranges import ByteRange
from hloflow.storage.fs.ownership import Owned
from hloflow.tasks.base.locate import exports
from hloflow.tasks.base.locate.inventory import is_torch_xla
from hloflow.tasks.base.model import ReadRequest
from hloflow.tasks.base.origin import Container
from hloflow.tasks.sources.read.stablehlo import jax_export, saved_model, torch_xla

_GZIP = b"\x1f\x8b"
_UTF16 = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_HEAD_BYTES = 1 << 16
_COMMENTS = re.compile(rb"(?:\s++|//[^\n]*+)*+")
_MLIR_START = re.compile(rb'module\b|"?[a-z_]+\.[a-z_]|[#!][\w$.-]+\s*=|\{-#|%|\Z')
_WEIGHTS_ONLY = (
    "Weights alone aren't a program. Pass a StableHLO module, and these as --checkpoint."
)
_KINDS_WE_READ = (
    "A source is StableHLO text or bytecode, a jax.export artifact, a SavedModel, torch_xla's "
    "folder, a Hugging Face model or a bundle."
)
_FOREIGN = (
    (re.compile(rb"\s*HloModule"), "XLA's HLO text", "Export StableHLO: lowered.as_text() in JAX."),
    (re.compile(rb".{8}\{\"", re.DOTALL), "a safetensors file", _WEIGHTS_ONLY),
    (re.compile(rb"\x93NUMPY"), "a NumPy array", _WEIGHTS_ONLY),
    (re.compile(rb"PK\x03\x04"), "a zip archive (npz, PyTorch or Keras)", _KINDS_WE_READ),
    (re.compile(rb"GGUF"), "a GGUF file", _KINDS_WE_READ),
    (re.compile(rb".{4}TFL3", re.DOTALL), "a TensorFlow Lite model", _KINDS_WE_READ),
    (re.compile(rb"(?i)\s*<(!doctype|html)"), "a web page", "Download the raw file."),
)


def functions_in(url: str) -> dict[str, tuple[str, str | None]]:
    """By name, each function's source and its entry there. It is empty for a lone module."""
    folder = url.removesuffix(f"/{saved_model.GRAPH}")
    if files.stat(folder):
        return {}
    if graph := files.stat(files.join(folder, saved_model.GRAPH)):
        names = (
            saved_model.signatures_of(folder) if _head(graph).startswith(saved_model.MAGIC) else []
        )
    elif "functions" in files.list_folders(url) and is_torch_xla(listed := files.list_files(url)):
        names = torch_xla.functions_of(listed)
    else:
        return {name: (place, None) for name, place in exports.export_files(url).items()}
    return {name: (url, name) for name in exports.main_first(names)} if names[1:] else {}


def refused_signatures(url: str, names: Sequence[str]) -> dict[str, str]:
    """Why each of a SavedModel's can't be read. One may hold TensorFlow's own preprocessing."""
    folder, refused = url.removesuffix(f"/{saved_model.GRAPH}"), {}
    for name in names if files.stat(files.join(folder, saved_model.GRAPH)) else ():
        try:
            saved_model.open_saved_model(folder, name)
        except InputError as error:
            refused[name] = str(error).partition("\n")[0]
    return refused


@contextmanager
def opened(request: ReadRequest) -> Iterator[Container]:
    """If the source is refused in the block, what was unpacked for it leaves the cache."""
    written: list[str] = []
    try:
        yield _open(request, written)
    except InputError:
        ours = Owned.listed(request.cache.root, written)
        for path in written:
            ours.remove(path)
        raise


def _open(request: ReadRequest, written: list[str]) -> Container:
    """The path of each file that is put in the cache is added to `written`."""
    url = request.source
    if (file := files.stat(url)) is None:
        if files.stat(files.join(url, saved_model.GRAPH)):
            return saved_model.open_saved_model(url, request.options.entry)
        if "functions" in files.list_folders(url) and is_torch_xla(listed := files.list_files(url)):
            return torch_xla.open_folder(url, listed, request.options)
        raise _not_a_file(url)
    if url.endswith(f"/{saved_model.GRAPH}") and _head(file).startswith(saved_model.MAGIC):
        return saved_model.open_saved_model(url.rpartition("/")[0], request.options.entry)
    for magic, unpack in ((_GZIP, _gunzip), (_UTF16, _as_utf8)):
        if _head(file).startswith(magic):
            file = _unpacked(file, request, unpack(file), written)
    if _is_module(url, _head(file), file.size > _HEAD_BYTES):
        return Container(ByteRange.whole(file), url)
    return jax_export.open_exported(ByteRange.whole(file), url)


def _is_module(url: str, head: bytes, goes_on: bool) -> bool:
    """Whether it starts as MLIR does, or else as a `jax.export` artifact. The rest is refused."""
    refuse_lfs_pointer(url, head)
    text = head.removeprefix(codecs.BOM_UTF8)
    if not text.strip() and not goes_on:
        raise InputError(f"{url} is empty", "Export or fetch it again.")
    if head.startswith(MAGIC) or _is_mlir(text):
        return True
    if MAGIC.startswith(head):
        raise InputError(f"{url} is truncated at byte {len(head)}", "Export or fetch it again.")
    for signature, kind, fix in _FOREIGN:
        if signature.match(head):
            raise InputError(f"{url} is {kind}, not a StableHLO module", fix)
    if jax_export.looks_like(head):
        return False
    raise InputError(
        f"{url} isn't a StableHLO module: it starts with {head[:16]!r}", _KINDS_WE_READ
    )


def _is_mlir(text: bytes) -> bool:
    comments = _COMMENTS.match(text)
    return b"\0" not in text[:8] and bool(comments and _MLIR_START.match(text, comments.end()))


def _head(file: FileInfo) -> bytes:
    return files.read_bytes(file.url, 0, _HEAD_BYTES)


def _not_a_file(url: str) -> InputError:
    names = sorted(files.top_level(url))
    if distributed.find_entry(url):
        return InputError(
            f"{url} is a distributed checkpoint with no config.json beside it",
            "Save the model's config there, or name the model as SOURCE and this as --checkpoint.",
        )
    if not names and not os.path.isdir(url):
        cause = "isn't a regular file" if os.path.exists(url) else "doesn't exist"
        return InputError(f"{url} {cause}", "Check the path.")
    if not names:
        return InputError(f"{url} is an empty folder", _KINDS_WE_READ)
    modules = [name for name in names if ".mlir" in name]
    return InputError(
        f"{url} is a folder with no config.json, {saved_model.GRAPH} or manifest.json: "
        f"it holds {some(names)}",
        f"Name the module itself, as in {files.join(url, modules[0])}."
        if modules
        else _KINDS_WE_READ,
    )


def _unpacked(
    file: FileInfo, request: ReadRequest, content: Generator[bytes], written: list[str]
) -> FileInfo:
    """A seekable copy in the cache, so that workers can each decode their own ranges."""
    path = f"unpacked/{digests.digest_of(file.url, file.size, file.version)}"
    url = request.cache.place(*path.split("/"))
    if files.stat(url) is None:
        with closing(content):
            first = next(content, b"")
            if not first.startswith(_UTF16):  # What is no module is refused before it is unpacked.
                _is_module(request.source, first[:_HEAD_BYTES], len(first) > _HEAD_BYTES)
            with files.create(url) as writer:
                for block in itertools.chain([first], content):
                    writer.write(block)
        written.append(path)
    return files.require(url)


def _gunzip(file: FileInfo) -> Generator[bytes]:
    with files.open_read(file.url) as packed:
        try:
            with gzip.open(packed) as stream:
                while block := stream.read(files.CHUNK_BYTES):
                    yield block
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            cause = "truncated" if isinstance(error, EOFError) else "damaged"
            raise InputError(
                f"{file.url} is a {cause} gzip file, at byte {packed.tell()}: {error}",
                "Fetch or compress it again.",
            ) from None


def _as_utf8(file: FileInfo) -> Generator[bytes]:
    """Windows PowerShell writes UTF-16 when output is redirected."""
    try:
        for text in codecs.iterdecode(map(bytes, ByteRange.whole(file).chunks()), "utf-16"):
            yield text.encode()
    except UnicodeDecodeError as error:
        raise InputError(
            f"{file.url} is truncated or damaged UTF-16: {error.reason}",
            "Export or fetch it again.",
        ) from None
