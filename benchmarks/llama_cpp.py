"""llama.cpp as a peer: a Llama checkpoint as GGUF, and its own tools' figures for that file.

conda-forge has the programs: `micromamba create -p PREFIX -c conda-forge "llama.cpp=*=cpu*"`.
"""

from __future__ import annotations

import http.client
import json
import os
import re
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import torch
from safetensors.torch import load_file

WINDOW = 512
_THREADS = ("--threads", len(os.sched_getaffinity(0)))


def write_gguf(checkpoint: Path, out: Path) -> Path:
    """In bf16. It knows only the LLaMA architecture with SmolLM's kind of tokenizer."""
    config = json.loads((checkpoint / "config.json").read_text())
    tokenizer = json.loads((checkpoint / "tokenizer.json").read_text())
    heads, shared = config["num_attention_heads"], config["num_key_value_heads"]
    writer = gguf.GGUFWriter(out, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(shared)
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    special = {each["content"] for each in tokenizer["added_tokens"]}
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.CONTROL if each in special else kinds.NORMAL for each in tokens])
    merges = tokenizer["model"]["merges"]
    writer.add_token_merges([each if isinstance(each, str) else " ".join(each) for each in merges])
    writer.add_add_bos_token(False)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    shards = map(load_file, sorted(checkpoint.glob("model*.safetensors")))
    for key, tensor in (item for shard in shards for item in shard.items()):
        if count := {"q_proj": heads, "k_proj": shared}.get(key.split(".")[-2]):
            # Its rotary embedding turns neighbours, where transformers turns a head's two halves.
            tensor = tensor.unflatten(0, (count, 2, -1)).transpose(1, 2).reshape(tensor.shape)
        name = names.get_name(key, try_suffixes=(".weight",))
        if tensor.ndim == 1:
            writer.add_tensor(name, tensor.float().numpy())
        else:
            raw = tensor.bfloat16().view(torch.uint8).numpy()
            writer.add_tensor(name, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return out


def _is_ready(port: int) -> bool:
    with suppress(OSError), closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


@dataclass(frozen=True)
class LlamaCpp:
    programs: Path

    def _run(self, name: str, *words: object) -> str:
        command = [self.programs / f"llama-{name}", *map(str, words)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=True)
        return done.stdout

    @contextmanager
    def serving(self, file: Path, *flags: object) -> Iterator[str]:
        """Its server on loopback, as the URL of its OpenAI API."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        words = "--model", file, "--host", "127.0.0.1", "--port", port, *_THREADS, *flags
        command = [self.programs / "llama-server", *map(str, words)]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as run:
            try:
                while not _is_ready(port):
                    assert run.poll() is None, f"{command} ended"
                    time.sleep(0.2)
                yield f"http://127.0.0.1:{port}/v1"
            finally:
                run.terminate()

    def quantise(self, file: Path, kind: str) -> Path:
        self._run("quantize", file, out := file.with_stem(kind), kind)
        return out

    def record(self, file: Path, text: Path, windows: int, base: Path) -> np.ndarray:
        """Store the model's predictions in `base`, and give the tokens of each window."""
        asked = "--ctx-size", WINDOW, "--chunks", windows, "--kl-divergence-base", base
        self._run("perplexity", "--model", file, "--file", text, *asked, *_THREADS)
        count = int(np.fromfile(base, "<i4", 1, offset=16)[0])
        return np.fromfile(base, "<i4", count * WINDOW, offset=20).reshape(count, WINDOW)

    def mean_kl(self, file: Path, base: Path) -> float:
        """Over the second half of each window, less its last token."""
        asked = "--ctx-size", WINDOW, "--kl-divergence-base", base, "--kl-divergence"
        said = self._run("perplexity", "--model", file, *asked, *_THREADS)
        return float(re.search(r"Mean +KLD: +(\S+)", said)[1])

    def tokens_a_second(self, file: Path, count: int) -> float:
        asked = "--n-prompt", 0, "--n-gen", count, "--output", "json"
        return json.loads(self._run("bench", "--model", file, *asked, *_THREADS))[0]["avg_ts"]
