"""Exports as stock transformers loads them, and vLLM's rules as its loader's source has them."""

import json
import re

import numpy as np
import torch
import transformers

from hloflow.spec.export import ExportOptions
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.bundle.weights import ModelWeights
from hloflow.tasks.operations.export.exporter import export
from hloflow.tasks.sources.calling.arrays import to_torch

PROMPT = torch.tensor([[1, 17, 42, 5, 80]])
WIDE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "layers": 2}
QUICK = {"seq_len": 16, "forward_only": True}


def exported(bundle, dest, **options):
    return export(str(bundle), str(dest), ExportOptions(to="huggingface", **options))


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def loaded(folder):
    kind = getattr(transformers, config_of(folder)["architectures"][0])
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def from_decoded_weights(bundle, like):
    """The model with the bundle's own values. A tower that it lacks is left at random."""
    opened = Bundle.open(bundle)
    config = like.config_class.from_dict(json.loads(opened.asset("config.json")))
    state = {name: to_torch(np.array(t.read())) for name, t in ModelWeights(opened).items()}
    return type(like).from_pretrained(None, config=config, state_dict=state, dtype=like.dtype)


def assert_writes_as_the_bundle(folder, bundle, prompt=PROMPT, tokens=12):
    ours = loaded(folder)
    how = {"do_sample": False, "min_new_tokens": tokens, "max_new_tokens": tokens}
    how |= {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    made, wanted = (m.generate(prompt, **how) for m in (ours, from_decoded_weights(bundle, ours)))
    assert made.sequences.tolist() == wanted.sequences.tolist()
    assert torch.equal(torch.stack(made.logits), torch.stack(wanted.logits))
    assert_vllm_takes(folder)
    return made.sequences[0]


def scheme_of(settings, module):
    def matches(names):
        return any(re.match(n[3:], module) if n.startswith("re:") else n == module for n in names)

    if matches(settings["ignore"]):
        return None
    [group] = [group for group in settings["config_groups"].values() if matches(group["targets"])]
    return group["weights"] | {"format": group["format"]}


def assert_vllm_takes(folder):
    if not (settings := config_of(folder).get("quantization_config")):
        return
    keys = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    packed = [key.removesuffix(".weight_scale") for key in keys if key.endswith(".weight_scale")]
    assert packed and not any(re.search("embed|lm_head", module) for module in packed)
    for module in packed:
        scheme = scheme_of(settings, module)
        if scheme["type"] == "float":
            assert scheme["strategy"] in ("channel", "block") and ".experts." not in module
        else:
            assert scheme["format"] == "pack-quantized" and scheme["group_size"] in (
                None,
                32,
                64,
                128,
            )
            assert scheme["symmetric"] or scheme["num_bits"] == 4
        parent, _, leaf = module.rpartition(".")
        for fused in (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")):
            assert leaf not in fused or all(
                scheme_of(settings, f"{parent}.{n}") == scheme for n in fused
            )
