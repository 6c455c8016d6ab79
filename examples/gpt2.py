"""Text generation with GPT-2 and a KV cache. Every operation of the model is a shark_tk kernel.

    pip install huggingface_hub safetensors 'tokenizers<1'
    python examples/gpt2.py "The meaning of life is"

The first run downloads the weights (350 MB) and compiles seven kernels. They then serve every
length of prompt and of text.
"""

import argparse
import json
import math
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk import kernels

MODEL = "distilbert/distilgpt2"
ARCHITECTURE = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}

M, N, K, V = tkl.sym.M, tkl.sym.N, tkl.sym.K, tkl.sym.V
L, H, D = tkl.sym.L, tkl.sym.H, tkl.sym.D
BM, BN, BK = tkl.sym.BM, tkl.sym.BN, tkl.sym.BK


@tk.gen.kernel(M)
def embed(
    tokens: tkl.InputBuffer[M, tkl.i64],
    words: tkl.InputBuffer[V, N],
    places: tkl.InputBuffer[M, N],
    out: tkl.OutputBuffer[M, N],
):
    i = tkl.program_id(0)
    out[i, :] = words[tokens[i], :] + places[i, :]


@tk.gen.thread(tkl.cdiv(M, BM), tkl.cdiv(N, BN))
def linear(
    x: tkl.InputBuffer[M, K],
    weight: tkl.InputBuffer[K, N],
    bias: tkl.InputBuffer[N],
    out: tkl.KernelBuffer[M, N],
    gelu: tkl.bool = False,
    add_to_out: tkl.bool = False,
):
    m, n = tkl.program_id(0) * BM, tkl.program_id(1) * BN
    y = tkl.broadcast(bias[n : n + BN], (BM,))
    for k in range(0, K, BK):
        y += x[m : m + BM, k : k + BK] @ weight[k : k + BK, n : n + BN]
    if gelu:
        y *= 0.5 + 0.5 * tkl.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y * y * y))
    if add_to_out:
        y += out[m : m + BM, n : n + BN]
    out[m : m + BM, n : n + BN] = y


@tk.gen.thread(tkl.cdiv(M, BM), H)
def attend(qkv: tkl.InputBuffer[L, 3, H, D], out: tkl.OutputBuffer[M, H, D]):
    """Causal attention for the last M of L positions, with a running softmax."""
    m, h = tkl.program_id(0) * BM, tkl.program_id(1)
    first = L - M + m
    queries = qkv[first : first + BM, 0, h, :] * D**-0.5
    top, total, weighted = -math.inf, 0.0, 0.0
    for n in range(0, min(first + BM, L), BN):
        scores = queries @ qkv[n : n + BN, 1, h, :].T
        is_seen = n + tkl.arange(BN) <= first + tkl.arange(BM)[:, None]
        scores = tkl.where(is_seen, scores, -math.inf)
        new_top = tkl.maximum(top, tkl.max(scores, axis=1, keepdims=True))
        weights, decay = tkl.exp(scores - new_top), tkl.exp(top - new_top)
        top, total = new_top, total * decay + tkl.sum(weights, axis=1, keepdims=True)
        weighted = weighted * decay + weights @ qkv[n : n + BN, 2, h, :]
    out[m : m + BM, h, :] = weighted / total


# A prompt has many rows, and is bound by arithmetic. A new token has one, and is bound by memory.
PREFILL = (
    linear.bind({BM: 256, BN: 192, BK: 256}).bind({BM: 32, BN: 32, BK: 32}, on="gpu"),
    attend.bind({BM: 64, BN: 64}).bind({BM: 16, BN: 16}, on="gpu"),
)
DECODE = linear.bind({BM: 1, BN: 384, BK: 8}), attend.bind({BM: 1, BN: 64})


def fetch(model, file):
    """A file of a model, which is a folder or a name on the Hugging Face hub."""
    return str(Path(model, file)) if Path(model).is_dir() else hf_hub_download(model, file)


class GPT2:
    """One sequence. Each call of `extend` continues it, until `reset`."""

    def __init__(self, model=MODEL):
        self.config = json.loads(Path(fetch(model, "config.json")).read_text("utf-8"))
        for key, value in ARCHITECTURE.items():
            if self.config.get(key, value) != value:
                raise ValueError(f"{model} has {key}={self.config[key]!r}, but GPT-2 has {value!r}")
        self.weights = {
            key.removeprefix("transformer."): x.astype(np.float32, copy=False)
            for key, x in load_file(fetch(model, "model.safetensors")).items()
        }
        self.limit, width = self.weights["wpe.weight"].shape
        heads = self.config["n_head"]
        # Each layer's projection writes its queries, keys and values straight into the cache.
        shape = self.config["n_layer"], self.limit, 3, heads, width // heads
        self.cache, self.length = np.empty(shape, np.float32), 0

    def reset(self):
        self.length = 0

    def extend(self, tokens):
        """Add the tokens to the sequence, and return the logits of the one to follow."""
        rows, start, end = len(tokens), self.length, self.length + len(tokens)
        self.require_room(rows)
        words, places = self.weights["wte.weight"], self.weights["wpe.weight"]
        if not rows or not all(0 <= token < len(words) for token in tokens):
            raise ValueError(f"the model needs one or more tokens, from 0 to {len(words) - 1}")
        linear, attend = DECODE if rows == 1 else PREFILL

        x = embed(np.array(tokens, np.int64), words, places[start:end])
        mixed = np.empty((rows, *self.cache.shape[3:]), np.float32)
        hidden = np.empty((rows, len(self.weights["h.0.mlp.c_fc.bias"])), np.float32)
        for n, qkv in enumerate(self.cache):
            newest = qkv[start:end].reshape(rows, -1)
            linear(self.norm(x, f"h.{n}.ln_1"), *self.part(f"h.{n}.attn.c_attn"), newest)
            attend(qkv[:end], mixed)
            linear(mixed.reshape(x.shape), *self.part(f"h.{n}.attn.c_proj"), x, add_to_out=True)
            linear(self.norm(x, f"h.{n}.ln_2"), *self.part(f"h.{n}.mlp.c_fc"), hidden, gelu=True)
            linear(hidden, *self.part(f"h.{n}.mlp.c_proj"), x, add_to_out=True)
        self.length = end
        return kernels.matmul(self.norm(x[-1], "ln_f"), words, transpose_b=True)

    def generate(self, prompt, count):
        """Yield up to `count` tokens that follow the prompt's, each the most likely."""
        self.reset()
        self.require_room(len(prompt) + count - 1)  # the last is never fed back
        tokens = prompt
        for _ in range(count):
            tokens = [int(self.extend(tokens).argmax())]
            if tokens == [self.config["eos_token_id"]]:
                return
            yield tokens[0]

    def require_room(self, count):
        if self.length + count > self.limit:
            raise ValueError(
                f"this needs a context of {self.length + count} tokens, but the model's is "
                f"{self.limit}. Use a shorter prompt, or ask for fewer tokens."
            )

    def part(self, name):
        return self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]

    def norm(self, x, name):
        return kernels.layernorm(x, *self.part(name), self.config["layer_norm_epsilon"])


def main(arguments=None):
    parser = argparse.ArgumentParser(description="Continues a text with GPT-2.")
    parser.add_argument("prompt", nargs="?", default="The meaning of life is")
    parser.add_argument("--tokens", type=int, default=40, help="the most to add")
    parser.add_argument("--model", default=MODEL, help="a folder, or a name on the hub")
    options = parser.parse_args(arguments)
    try:
        model = GPT2(options.model)
        tokenizer = Tokenizer.from_buffer(Path(fetch(options.model, "tokenizer.json")).read_bytes())
        prompt = tokenizer.encode(options.prompt).ids or [model.config["bos_token_id"]]
        print(tokenizer.decode([*prompt, *model.generate(prompt, options.tokens)]))
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
