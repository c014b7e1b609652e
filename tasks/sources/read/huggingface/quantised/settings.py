"""The rule for a `quantization_config`: a setting that isn't known may change what a code means.

The bundle and its reference would both ignore it, so each one is read by its format, or known to
say only how the codes were chosen or are served, or named with `--leave-out`, or is a refusal.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from hloflow.spec.errors import InputError, some

_CALIBRATION = r"""
    calib.* damp.* observer.* dataset.* tokenizer batch_size model_seqlen seqlen n_?samples seed
    percdamp static_groups true_sequential act_group_aware hyb_act mse v2 v2_alpha gptaq.* foem
    pad_token_id cache_block_outputs module_name_preceding_first_block device offload_to_disk.*
    parallel_packing pack_impl amp iters lr minmax_lr gradient_accumulate_steps low_[cg]pu_mem_usage
    enable_(minmax_tuning|norm_bias_tuning|quanted_input|alg_ext|torch_compile) use_quant_input
    n_?blocks train_bs scale_dtype duo_scaling apply_clip
"""
_PROVENANCE = r"""
    quant_method method meta provider producer quant_library (autoround|transformers)_version
    model_name_or_path model_file_base_name global_compression_ratio
"""
_CHOICE_OF_MODULES = r"""
    modules_to_(not_)?convert modules_in_block_to_quantize block_name_to_quantize ignore
    ignored_layers exclude_modules to_quant_block_names quant_block_list supported_types lm_head
    packed_modules_mapping
"""
_SERVING = r"""
    backend (use|disable)_exllama(v2)? exllama_config use_cuda_fp16 max_input_length do_fuse
    fuse_max_seq_len modules_to_fuse dequantize run_compressed use_optimized_inference
    act_(bits|data_type|dynamic|sym|group_size) activation(_scheme|_scale_ub)? kv_cache_.*
    static_(kv|attention)_(dtype|granularity)
"""
_HARMLESS = re.compile(
    "|".join((_CALIBRATION + _PROVENANCE + _CHOICE_OF_MODULES + _SERVING).split())
)


def unknown(settings: Mapping[str, Any], read: Collection[str]) -> Iterator[str]:
    """One that is null, false or empty turns nothing on."""
    for name, value in settings.items():
        off = value is False or value in (None, "", [], {})
        if not off and name not in read and not _HARMLESS.fullmatch(name):
            yield name


def refusal(names: Collection[str], method: str, url: str) -> InputError:
    flags = " ".join(f"--leave-out {shlex.quote(f'quantization_config.{n}')}" for n in names)
    return InputError(
        f"the quantization_config in {url} has settings that aren't known for {method}, and that "
        f"may change what its codes stand for: {some(names)}",
        f"If the weights are decoded in the same way without them, pass {flags}.",
        "Otherwise have its maker's tools dequantise it.",
        unused=list(names),
    )
