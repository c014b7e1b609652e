"""coremltools and stablehlo-coreml, imported without the frameworks that they would import."""

from __future__ import annotations

import sys

__all__ = ["Function", "StableHloConverter", "ct", "load_program", "mb", "sanitize_name", "shc"]

_FRONT_ENDS = ("tensorflow", "torch", "transformers", "sklearn", "xgboost")

# coremltools imports each framework that it finds: many seconds, and a gigabyte.
_hidden = [name for name in _FRONT_ENDS if name not in sys.modules]
sys.modules.update(dict.fromkeys(_hidden))  # type: ignore[arg-type]
try:
    import coremltools as ct
    import stablehlo_coreml as shc
    from coremltools.converters.mil.frontend.milproto.load import load as load_program
    from coremltools.converters.mil.mil import Builder as mb
    from coremltools.converters.mil.mil import Function
    from stablehlo_coreml.converter import StableHloConverter
    from stablehlo_coreml.function_interface import sanitize_name
finally:
    for _name in _hidden:
        del sys.modules[_name]
