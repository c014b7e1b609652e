"""Which bundles of earlier releases may be wrong, although their sources haven't changed."""

from __future__ import annotations

from hloflow.spec.manifest import READER, Manifest
from hloflow.storage.fs import files
from hloflow.tasks.base.job import Job
from hloflow.tasks.base.locate import model_folder


def may_be_wrong(manifest: Manifest, job: Job) -> bool:
    """Such a bundle is up to date only if today's job would write the same."""
    if manifest.job.reader == READER or files.stat(job.source):
        return False
    if not model_folder.is_model_folder(job.source):
        return False
    found = model_folder.locate(job.source, job.reading)
    config = model_folder.read_settings(found.folder, model_folder.CONFIG)
    packing = config.get("quantization_config") or {}
    is_rounded = bool(job.options.dtype)
    return any(
        (
            found.modules,  # Its tokenizer may truncate at another length.
            config.get("rope_parameters") and config.keys() & {"rope_scaling", "rope_theta"},
            packing.keys() & {"weight_scale_semantics", "dynamic"} or packing.get("lm_head"),
            packing.get("quant_method") == "awq" and job.options.leave_out,
            is_rounded and any("e_score_correction_bias" in name for name in manifest.weights),
        )
    )
