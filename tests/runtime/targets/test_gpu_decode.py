"""A decode step at a real size, read from what the compiler makes of it for an H100."""

import math
import re

import pytest
import transformers

from hloflow.runtime.targets.target import TARGETS
from hloflow.runtime.xla.compiler import _compile
from hloflow.spec.generation import steps
from tests.pipeline import plan_for

H100 = TARGETS["cuda:h100"]
pytestmark = pytest.mark.skipif(not H100.installed, reason="no CUDA compiler")
slow = pytest.mark.slow

LLAMA_8B = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
QWEN3_30B = {"num_experts": 128, "head_dim": 128}
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
NO_BYTES_MOVE = ("parameter", "bitcast", "tuple", "get-tuple-element")


def new_arrays(hlo):
    """The elements of each array that the program writes, but for those that it updates."""
    bodies = dict(re.findall(r"(?ms)^%?([\w.-]+) \(.*?\{\n(.*?)^\}", hlo))
    for line in hlo[hlo.index("\nENTRY") :].splitlines():
        made = re.match(r"\s*(?:ROOT )?%?[\w.-]+ = (.*?) ([\w-]+)\(", line)
        called = re.search(r"calls=%?([\w.-]+)", line)
        if not made or made[2] in NO_BYTES_MOVE:
            continue
        if not called or not re.search(r"ROOT .*dynamic[-_]update[-_]slice", bodies[called[1]]):
            arrays = re.findall(r"\[([\d,]+)\]", made[1])
            for shape in arrays[:1] if "__cublas" in line else arrays:  # Then comes scratch space.
                yield math.prod(map(int, shape.split(","))), line


@pytest.mark.parametrize(
    ("name", "config", "options"),
    [
        ("MixtralForCausalLM", {}, {}),
        pytest.param("MixtralForCausalLM", {}, {"batch": 4}, marks=slow, id="every expert"),
        pytest.param("MixtralForCausalLM", FP8, {}, marks=slow, id="packed experts"),
        pytest.param("Qwen3MoeForCausalLM", QWEN3_30B, {}, marks=slow, id="128 experts"),
        pytest.param("GptOssForCausalLM", {}, {}, marks=slow, id="stacked experts"),
        pytest.param("LlamaForCausalLM", LLAMA_8B, {"seq_len": 2048}, marks=slow, id="8B"),
        pytest.param("LlamaForCausalLM", LLAMA_8B, {"quantize": "int8"}, marks=slow, id="int8"),
    ],
)
def test_decode_has_no_branch_on_the_host_and_copies_no_weight_or_cache(
    name, config, options, tmp_path
):
    settings = {"num_hidden_layers": 1, "architectures": [name], "dtype": "bfloat16", **config}
    getattr(transformers, name).config_class(**settings).save_pretrained(tmp_path / "m")
    made = plan_for(tmp_path / "m", **{"seq_len": 128, **options}).programs
    decode = made.functions[steps(made.functions)[-1].name]
    cache = {
        spec.name: math.prod(spec.shape) for spec in decode.inputs if spec.name in decode.carried
    }
    for number, stage in enumerate(decode.stages):
        dump, program = tmp_path / str(number), made.portable[stage.program]
        executable = _compile(program, H100, None, xla_dump_to=str(dump))[0]
        thunks = max(dump.glob("*thunk_sequence*.txt"), key=lambda p: len(p.name)).read_text()
        assert not re.search(r"kConditional|kWhile", thunks), stage.name
        hlo, updated = executable.hlo_modules()[0].to_string(), decode.updates(stage)
        # Beside its cache, the layer's largest array is that of its experts' rows.
        limit = 1 << 20 if "Llama" not in name or not updated else min(cache.values())
        for elements, line in new_arrays(hlo):
            assert elements < limit and elements not in cache.values(), line[:300]
        if updated:
            assert re.findall(r"(?m)^\d+: (\w+)", thunks) == ["kCommandBuffer"]
            memory = executable.get_compiled_memory_stats()
            assert memory.alias_size_in_bytes == 2 * sum(cache.values())
