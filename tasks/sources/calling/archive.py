"""A `.pt2` file of `torch.export.save`, unless it would have PyTorch run Python of its choosing.

The loader unpickles objects, evaluates shape expressions, imports the modules that a pytree names,
and pastes the graph's names into Python code that it then runs.
"""

from __future__ import annotations

import ast
import io
import json
import pickle
import re
import zipfile
from collections.abc import Iterator
from typing import IO, Any

import torch

from hloflow.spec.errors import HloflowError, InputError
from hloflow.spec.options import Options
from hloflow.storage.formats.safetensors_format import refuse_lfs_pointer
from hloflow.storage.fs import files

# SymPy's classes and PyTorch's own, as `torch.export.save` spells them.
_ARITHMETIC = frozenset(
    """Add Mul Pow Mod Max Min Abs floor ceiling Integer Rational Identity Where Piecewise
    ExprCondPair FloorDiv CeilDiv CleanDiv PythonMod ModularIndexing LShift RShift PowByNatural
    FloatPow FloatTrueDiv IntTrueDiv CeilToInt FloorToInt TruncToInt RoundToInt RoundDecimal ToFloat
    TruncToFloat IsNonOverlappingAndDenseIndicator OpaqueUnaryFn_sqrt OpaqueUnaryFn_log2 And Or Not
    Eq Ne Equality Unequality LessThan GreaterThan StrictLessThan StrictGreaterThan""".split()  # noqa: SIM905
)
_OPERATORS = (ast.BinOp, ast.UnaryOp, ast.Compare, ast.operator, ast.unaryop, ast.cmpop, ast.Load)
_SYMBOL = re.compile(r"[a-z]{1,3}\d+|true|false|oo|int_oo")
_LITERAL = re.compile(
    rf"Symbol\('({_SYMBOL.pattern})'(, [a-z_]+=(True|False))*\)"
    r"|Float\('-?[\d.]+(e[+-]?\d+)?'(, precision=\d{1,3})?\)"
)
_QUOTABLE = re.compile(r"""[^"'\\\r\n]*""")
_IDENTIFIER = re.compile(r"\w*")
_PATHS = ("parameter_name", "buffer_name", "tensor_constant_name", "custom_obj_name", "fqn")
_IDENTIFIERS = ("name", "as_name", "user_input_name", "forward_arg_names")
_OP = re.compile(
    r"torch\.ops(\.(?!__(class|dict|globals)__)\w+){2,3}|torch\.(sym_|_sym_)\w+|(_operator|math)\.[a-z_]+"
)
_NOT_FOR_SHAPES = ("_operator.call", "_operator.attrgetter", "_operator.methodcaller")
_IMPORTS = ("__enum__", "default_factory_module")
_SAVE = "Save it again with torch.export.save(torch.export.export(model, example_inputs), path)."


def load(url: str, options: Options) -> tuple[Any, dict[str, Any], int]:
    """The module, its example inputs by name, and how many of those are positional."""
    refuse_lfs_pointer(url, files.read_bytes(url, 0, 32))
    try:
        with files.open_read(url) as stream:
            if not options.trust_remote_code:
                _refuse_code(stream, url)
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
    return module, {**dict(zip(names, args, strict=True)), **kwargs}, len(args)


def _refuse_code(stream: IO[bytes], url: str) -> None:
    with zipfile.ZipFile(stream) as archive:
        names = archive.namelist()
        if len({name.lower() for name in names}) < len(names):
            raise _refusal(url, "it has two members of one name")
        for name in names:
            if cause := next(_hazards(archive, name), None):
                raise _refusal(url, f"{name} {cause}")


def _refusal(url: str, cause: str) -> InputError:
    return InputError(
        f"{url} holds more than tensors and arithmetic, so loading it could run any code: {cause}",
        "If you trust it, pass --trust-remote-code.",
    )


def _hazards(archive: zipfile.ZipFile, member: str) -> Iterator[str]:
    name = member.lower()  # As PyTorch's reader finds members.
    if "/aotinductor/" in name:
        yield "is compiled code"
    elif name.endswith(".pt") or name in (
        "serialized_state_dict.json",
        "serialized_constants.json",
    ):
        try:
            if content := archive.read(member):
                torch.load(io.BytesIO(content), weights_only=True)
        except pickle.UnpicklingError:
            yield "is a pickle"
    elif name.endswith("_config.json") and "/models/" not in name:
        entries = json.loads(archive.read(member)).get("config", {}).values()
        if any(entry["use_pickle"] or "_obj" in entry["path_name"] for entry in entries):
            yield "lists a pickle"
    elif "/models/" in name or name == "serialized_exported_program.json":
        yield from _in_program("", json.loads(archive.read(member)))


def _in_program(key: str, value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for inner, each in value.items():
            yield from _in_program(inner, each)
    elif key == "expr_str" and not isinstance(value, str):
        yield "has a shape expression that isn't text"
    elif isinstance(value, list):
        for each in value:
            yield from _in_program(key, each)
    elif isinstance(value, str) and not _is_harmless(key, value):
        yield f"has the {'shape expression' if key == 'expr_str' else key} {value[:80]!r}"


def _is_harmless(key: str, text: str) -> bool:
    if key == "expr_str":
        return _is_arithmetic(text)
    if key in ("target", "as_operator"):
        return bool(_OP.fullmatch(text)) and text not in _NOT_FOR_SHAPES
    if key in ("in_spec", "out_spec"):
        imports = any(word in _unescaped(text) for word in _IMPORTS)
        return not imports and (
            key == "out_spec" or all(map(_IDENTIFIER.fullmatch, _keywords(text)))
        )
    if key in _PATHS:
        return bool(_QUOTABLE.fullmatch(text))
    return key not in _IDENTIFIERS or bool(_IDENTIFIER.fullmatch(text))


def _keywords(in_spec: str) -> list[str]:
    """Those of the pair of positional and keyword arguments that a pytree describes."""
    children = json.loads(in_spec)[1]["children_spec"]
    return list(json.loads(children[1]["context"])) if len(children) == 2 else []


def _unescaped(text: str) -> str:
    """A pytree's description is JSON, whose strings hold JSON again."""
    while (plain := re.sub(r"\\+u([0-9a-fA-F]{4})", lambda m: chr(int(m[1], 16)), text)) != text:
        text = plain
    return text


def _is_arithmetic(expression: str) -> bool:
    """SymPy evaluates any string that an expression holds, so only names and digits may be one."""
    try:
        tree = ast.parse(_LITERAL.sub("(s0)", expression), mode="eval")
    except (SyntaxError, ValueError):
        return False
    nodes = list(ast.walk(tree.body))
    called = {node.func for node in nodes if isinstance(node, ast.Call)}
    return (
        expression.isascii()
        and "#" not in expression
        and all(
            isinstance(node, ast.Name) and node.id in _ARITHMETIC
            if node in called
            else isinstance(node, (*_OPERATORS, ast.Call))
            or (isinstance(node, ast.Name) and _SYMBOL.fullmatch(node.id))
            or (isinstance(node, ast.Constant) and isinstance(node.value, int | float))
            for node in nodes
        )
    )
