"""Prefect flows over a Dask cluster. Wiring only: the work is in `hloflow.tasks`."""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING, Any

from hloflow.spec.export import ExportOptions
from hloflow.spec.options import Options

if TYPE_CHECKING:
    from hloflow.flows.batching import batch
    from hloflow.flows.conversion import convert
    from hloflow.flows.exporting import export
    from hloflow.flows.validation import validate

__all__ = ["ExportOptions", "Options", "batch", "convert", "export", "validate"]

_MODULES = {
    "batch": "batching",
    "convert": "conversion",
    "export": "exporting",
    "validate": "validation",
}

# Any server that Prefect starts for us inherits these.
os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
os.environ.setdefault("PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY", "false")
os.environ.setdefault("DO_NOT_TRACK", "1")


def __getattr__(name: str) -> Any:
    """Prefect takes seconds to import, so the server and the workers are started first."""
    if name in _MODULES:
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
