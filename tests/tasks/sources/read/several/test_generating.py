"""Exports that generate: the Flax example, and MaxEngine's two steps."""

import functools
import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest
from tokenizers import Tokenizer

from examples import flax_llama
from hloflow.ir import mlir
from hloflow.runtime import load
from hloflow.runtime.generate.sampling import Sampling
from hloflow.runtime.generate.session import continuations, extend
from hloflow.spec.errors import InputError, ValidationError
from hloflow.spec.manifest import NOT_RUN, PASSED
from hloflow.storage.bundle.reader import Bundle
from hloflow.storage.formats.tensor_files import read_arrays
from hloflow.tasks.sources.transform.pipeline import read_model
from tests.exports import shared
from tests.pipeline import convert_directly, job_for

pytestmark = pytest.mark.xdist_group("flax")

PROMPTS = [[7, 9, 200], [5], [1, 2, 3, 4, 5, 6, 7, 8], [40, 41]]


parameters = functools.cache(flax_llama.parameters)


def flax_tokens(step, prompt, count):
    params, ids, run = parameters(step), list(prompt), jax.jit(flax_llama.prefill)
    for _ in range(count):
        logits = run(params, np.array([ids + [0] * (40 - len(ids))]))["logits"]
        ids.append(int(logits[0, len(ids) - 1].argmax()))
    return ids[len(prompt) :]


def our_tokens(bundle, prompts, count):
    loaded, sampling = load(bundle), Sampling.model_validate({"max_new_tokens": count})
    texts = continuations(loaded.manifest, prompts, sampling)
    list(extend(loaded, texts))
    return [text.tokens for text in texts]


@pytest.mark.slow
@pytest.mark.parametrize("prompts", [PROMPTS, [list(range(20, 33)), [3]]], ids=["uneven", "long"])
def test_it_generates_flax_own_tokens(flax_bundle, prompts):
    assert our_tokens(flax_bundle, prompts, 5) == [flax_tokens(0, p, 5) for p in prompts]


@pytest.mark.slow
def test_the_command_generates_text(flax_bundle, hloflow):
    tokenizer = Tokenizer.from_file(str(flax_bundle / "assets" / "tokenizer.json"))
    wanted = tokenizer.decode(flax_tokens(0, tokenizer.encode("Hello").ids, 6))
    ran = hloflow("generate", flax_bundle, "--prompt=Hello", "--max-new-tokens=6", "--json")
    assert ran.json["text"] == wanted


@pytest.mark.slow
def test_weights_are_stored_once_and_each_function_has_real_state(flax_bundle):
    manifest = Bundle.open(flax_bundle).manifest
    saved = jax.tree.leaves(jax.eval_shape(flax_llama.parameters, 0))
    assert manifest.weight_bytes == 4 * sum(leaf.size for leaf in saved)
    carried = {case.function for case in manifest.validation.cases if case.name == "carried"}
    assert carried == {"prefill", "decode"}


@pytest.mark.slow
def test_state_stays_on_the_device_between_calls(flax_bundle):
    session, tokens = load(flax_bundle).stateful(), np.arange(10).reshape(2, 5)
    assert list(session.run({"tokens": tokens[:, :3]}, "prefill")) == ["logits"]
    for slot in (3, 4):
        made = session.run({"tokens": tokens[:, slot], "positions": np.full(2, slot)}, "decode")
    whole = jax.jit(flax_llama.prefill)(parameters(0), tokens)
    np.testing.assert_allclose(made["logits"][:, 0], whole["logits"][:, -1], atol=1e-4)
    keys = session.read("cache.layer_1.keys")
    np.testing.assert_allclose(keys[:, :5], whole["cache"]["layer_1"]["keys"], atol=1e-4)
    assert keys.shape[:2] == (2, flax_llama.CONTEXT)


def described(flax, folder, old, new):
    shutil.copytree(flax / "exports", folder)
    assert old in flax_llama.DESCRIPTION
    (folder / "hloflow.toml").write_text(flax_llama.DESCRIPTION.replace(old, new))
    return folder


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('positions = "positions"', "", "doesn't say what positions should be"),
        ('"positions"', '"position"', "Did you mean positions"),
        ("positions =", "position =", "there is no key decode.position"),
        ("context = 128", "", "must have .prefill., .decode. and context"),
        ('"tokenizer"', '"./absent"', "is no folder that holds one"),
    ],
)
def test_a_faulty_description_is_refused(flax, tmp_path, old, new, words):
    source, sizes = described(flax, tmp_path / "e", old, new), ["b=1", "t=4"]
    with pytest.raises(InputError, match=words):
        read_model(job_for(source, checkpoint=flax / "step-0", size=sizes))


def test_a_described_export_needs_its_sizes(flax):
    with pytest.raises(InputError, match="--size NAME"):
        read_model(job_for(flax / "exports", checkpoint=flax / "step-0"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("context = 128", "context = 200", "has fewer slots"),
        (
            'tokens = "tokens"\npositions = "positions"',
            'tokens = "positions"\npositions = "tokens"',
            "doesn't go on from prefill",
        ),
    ],
)
def test_a_description_that_would_give_wrong_text_fails(flax, tmp_path, old, new, words):
    source, sizes = described(flax, tmp_path / "e", old, new), ["b=1", "t=8"]
    with pytest.raises(ValidationError, match=words):
        convert_directly(source, tmp_path / "b", checkpoint=flax / "step-0", size=sizes)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["decode", "prefill@b=1,t=8"])
def test_a_fault_in_any_function_or_size_fails_and_is_named(flax, tmp_path, name):
    def tamper(model):
        function = model.functions[name]
        with mlir.context():
            text = str(mlir.parse(function.module))
            assert "stablehlo.sine" in text
            module = mlir.to_bytecode(mlir.parse(text.replace("stablehlo.sine", "stablehlo.tanh")))
        return replace(model, functions={**model.functions, name: replace(function, module=module)})

    options = {"checkpoint": flax / "step-0", "size": ["b=1,2", "t=8"]}
    with pytest.raises(ValidationError, match=f"^{name}: validation failed at"):
        convert_directly(flax / "exports", tmp_path / "b", tamper=tamper, **options)
    assert not (tmp_path / "b" / "manifest.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{}, {"tensor_parallel": 2}], ids=["pipeline", "split"])
def test_for_two_h100s_and_the_next_checkpoint(flax, tmp_path, layout):
    options = {"size": ["b=1,4", "t=8"], "target": ["cpu", "cuda:h100"], "devices": 2, **layout}
    first = convert_directly(
        flax / "exports", tmp_path / "a", checkpoint=flax / "step-0", **options
    )
    assert first.validation.targets == {"cpu": PASSED, "cuda:h100": NOT_RUN}
    flax_llama.save(tmp_path, 1)
    second = convert_directly(tmp_path / "a", tmp_path / "b", checkpoint=tmp_path / "step-1")
    assert (second.compiled, second.validation.targets) == (0, first.validation.targets)
    before, after = (Bundle.open(tmp_path / name).manifest for name in "ab")
    assert after.functions == before.functions and after.weights_digest != before.weights_digest


@pytest.mark.slow
def test_the_next_checkpoint_generates_its_own_tokens(flax_bundle, tmp_path):
    flax_llama.save(tmp_path, 1)
    made = convert_directly(flax_bundle, tmp_path / "b", checkpoint=tmp_path / "step-1")
    assert made.compiled == 0
    assert our_tokens(tmp_path / "b", PROMPTS, 4) == [flax_tokens(1, p, 4) for p in PROMPTS]


MAXENGINE = """
context = 9
[prefill]
tokens = "padded_tokens"
length = "true_length"
[decode]
function = "generate"
tokens = "decode_state.tokens"
"""


@pytest.mark.slow
@pytest.mark.parametrize("description", ["", MAXENGINE], ids=["plain", "described"])
def test_maxengine_steps_share_a_bundle(tmp_path, description):
    folders = {name: shared("exports") / f"maxtext_{name}" for name in ("prefill", "generate")}
    (tmp_path / "e").mkdir()
    (tmp_path / "e" / "hloflow.toml").write_text(description)
    for name, folder in folders.items():
        (tmp_path / "e" / f"{name}.jaxexport").symlink_to(folder / "model.jaxexport")
    convert_directly(tmp_path / "e", tmp_path / "b", checkpoint=folders["prefill"] / "ckpt")
    loaded = load(tmp_path / "b")
    prefill, generate = loaded.manifest.functions.values()
    assert set(prefill.weights) == set(generate.weights) == set(loaded.manifest.weights)
    given, wanted = (
        {name: read_arrays(str(folder / f"{kind}.safetensors")) for name, folder in folders.items()}
        for kind in ("inputs", "outputs")
    )
    for name in folders:
        made = loaded.run(given[name], name)
        for key, array in wanted[name].items():
            np.testing.assert_allclose(made[key].astype("f4"), array.astype("f4"), atol=0.06)
    session = loaded.stateful()
    session.run(given["prefill"], "prefill")
    logits = session.run({}, "generate")["logits"]
    np.testing.assert_allclose(logits, wanted["generate"]["logits"], atol=0.06)
    if description:
        prompt = given["prefill"]["padded_tokens"][: int(given["prefill"]["true_length"])]
        theirs = [int(wanted[name]["logits"].argmax()) for name in folders]
        assert our_tokens(tmp_path / "b", [prompt.tolist()], 2) == [theirs]
