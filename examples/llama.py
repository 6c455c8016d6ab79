"""Chat with a Llama model, with a KV cache. Every operation of the model is a shark_tk kernel.

    pip install huggingface_hub jinja2 safetensors 'tokenizers<1'
    python examples/llama.py "Why is the sky blue?" --weights int8

With no question it reads one from each line of its input. The first run downloads the weights
(270 MB) and compiles the kernels, which then serve every length of text.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from jinja2.sandbox import ImmutableSandboxedEnvironment
from ml_dtypes import bfloat16
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk import kernels

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMS = "f32", "bf16", "int8", "int4"
ARCHITECTURE = {
    "model_type": "llama",
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_scaling": None,
}

M, N, V, T = tkl.sym.M, tkl.sym.N, tkl.sym.V, tkl.DTypeVar("T")


@tk.gen.kernel(M)
def embed(
    tokens: tkl.InputBuffer[M, tkl.i64],
    table: tkl.InputBuffer[V, N, T],
    out: tkl.OutputBuffer[M, N, T],
):
    i = tkl.program_id(0)
    out[i, :] = table[tokens[i], :]


@tk.gen.kernel(M)
def to_int8(
    weight: tkl.InputBuffer[M, N, T],
    integers: tkl.OutputBuffer[M, N, tkl.i8],
    scales: tkl.OutputBuffer[M, tkl.f32],
):
    i = tkl.program_id(0)
    row = tkl.to_dtype(weight[i, :], tkl.f32)
    scales[i] = scale = tkl.max(abs(row)) / 127
    integers[i, :] = tkl.floor(row / scale + 0.5)  # a row of zeros gives NaN, which is stored as 0


@tk.gen.kernel(1)
def sample(
    logits: tkl.InputBuffer[1, V, tkl.f32],
    temperature: tkl.f32,
    seed: tkl.i64,
    position: tkl.i64,
    token: tkl.OutputBuffer[1, tkl.i64],
):
    """Draws one of the 50 likeliest tokens. At a temperature of 0, that is the likeliest."""
    best, tokens = tkl.topk(logits[0, :], 50)
    reached = tkl.cumsum(tkl.where(tokens >= 0, tkl.exp((best - best[0]) / temperature), 0))
    drawn = tkl.sum(reached < tkl.rand(seed, position) * reached[-1]) if temperature > 0 else 0
    token[0] = tokens[drawn]


def linear(weight, form):
    """The function `x @ weight.T`, with the weight held in one of FORMS."""
    if form == "int4":
        packed = kernels.pack_int4(weight, transpose_b=True)
        return lambda x: kernels.matmul(x, packed, quantize_a=True)
    weight, scales = to_int8(weight) if form == "int8" else (weight, None)
    return lambda x: kernels.matmul(x, weight, scales=scales, transpose_b=True)


class Layer:
    def __init__(self, weights, config, form, context):
        self.eps = config["rms_norm_eps"]
        self.norms = weights["input_layernorm"], weights["post_attention_layernorm"]

        def stacked(*names):
            """Products that share their input are one product."""
            return linear(np.concatenate([weights[f"{x}_proj"] for x in names]), form)

        self.qkv, self.o = stacked(*(f"self_attn.{x}" for x in "qkv")), stacked("self_attn.o")
        self.gate_up, self.down = stacked("mlp.gate", "mlp.up"), stacked("mlp.down")
        shape = config["num_key_value_heads"], context, config["head_dim"]
        self.keys, self.values = np.empty((2, *shape), self.norms[0].dtype)

    def __call__(self, x, residual, start, angles):
        """A layer's input and its output are each the sum of two arrays, which a norm adds."""
        x, residual = kernels.add_rmsnorm(x, residual, self.norms[0], self.eps)
        x = self.o(self.attend(x, start, angles))
        x, residual = kernels.add_rmsnorm(x, residual, self.norms[1], self.eps)
        both = self.gate_up(x)
        half = both.shape[1] // 2
        return self.down(kernels.swiglu(both[:, :half], both[:, half:])), residual

    def attend(self, x, start, angles):
        rows, end, (groups, _, size) = len(x), start + len(x), self.keys.shape
        # Attention wants the heads first. These are views, so nothing is copied.
        heads = self.qkv(x).reshape(rows, -1, size).swapaxes(0, 1)
        turned = kernels.rope(heads[:-groups], *angles)
        self.keys[:, start:end], self.values[:, start:end] = turned[-groups:], heads[-groups:]
        q, k, v = turned[:-groups], self.keys[:, :end], self.values[:, :end]
        return kernels.attention(q, k, v, causal=True).swapaxes(0, 1).reshape(rows, -1)


class Llama:
    """One sequence. Each call of `extend` continues it, and lowering `length` takes tokens back."""

    def __init__(self, model=MODEL, form="bf16", context=2048):
        self.config = config = read_json(model, "config.json")
        for key, value in ARCHITECTURE.items():
            if config.get(key, value) != value:
                raise ValueError(f"{model} has {key}={config[key]!r}, but this needs {value!r}")
        rope = config.get("rope_parameters", config)
        if rope.get("rope_type", "default") != "default":
            raise ValueError(f"{model} scales its rotary angles, which this does not")
        size = config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
        frequencies = rope["rope_theta"] ** -(np.arange(0, size, 2) / size)
        angles = np.arange(context)[:, None] * frequencies
        self.cos, self.sin = np.float32([np.cos(angles), np.sin(angles)])

        dtype, stored = np.float32 if form == "f32" else bfloat16, fetch(model, "model.safetensors")
        weights = {
            key.removesuffix(".weight"): x.astype(dtype) for key, x in load_file(stored).items()
        }
        self.table, self.norm = weights["model.embed_tokens"], weights["model.norm"]
        self.head = linear(weights.get("lm_head", self.table), form)
        self.layers, self.context, self.length = [], context, 0
        for n in range(config["num_hidden_layers"]):
            own = {key.removeprefix(f"model.layers.{n}."): x for key, x in weights.items()}
            self.layers.append(Layer(own, config, form, context))

    def extend(self, tokens, last=1):
        """Adds the tokens, and returns the logits that follow each of the `last` of them."""
        start, end = self.length, self.length + len(tokens)
        if not len(tokens) or not all(0 <= token < len(self.table) for token in tokens):
            raise ValueError(f"the model needs one or more tokens, from 0 to {len(self.table) - 1}")
        if end > self.context:
            raise ValueError(f"this needs a context of {end} tokens, but it is {self.context}")
        x = embed(np.array(tokens, np.int64), self.table)
        residual, angles = np.zeros_like(x), (self.cos[start:end], self.sin[start:end])
        for layer in self.layers:
            x, residual = layer(x, residual, start, angles)
        self.length, eps = end, self.config["rms_norm_eps"]
        x, _ = kernels.add_rmsnorm(x[-last:], residual[-last:], self.norm, eps)
        return self.head(x).astype(np.float32)

    def generate(self, tokens, count, temperature=0.0, seed=0):
        """Adds the tokens, and yields up to `count` that follow."""
        for _ in range(count):
            tokens = sample(self.extend(tokens), temperature, seed, self.length).tolist()
            if tokens[0] in np.ravel(self.config["eos_token_id"]):
                return
            yield tokens[0]


def fetch(model, file):
    """A file of a model, which is a folder or a name on the Hugging Face hub."""
    return Path(model, file) if Path(model).is_dir() else Path(hf_hub_download(model, file))


def read_json(model, file):
    return json.loads(fetch(model, file).read_bytes())


def chat(model, form, questions, *sampling):
    llama = Llama(model, form)
    tokenizer = Tokenizer.from_buffer(fetch(model, "tokenizer.json").read_bytes())
    settings = read_json(model, "tokenizer_config.json")
    template = ImmutableSandboxedEnvironment(trim_blocks=True).from_string(
        settings["chat_template"]
    )
    messages, cached = [], []
    for question in filter(None, map(str.strip, questions)):
        messages.append({"role": "user", "content": question})
        text = template.render(settings, messages=messages, add_generation_prompt=True)
        prompt = tokenizer.encode(text, add_special_tokens=False).ids
        # The cache still holds the earlier prompt, which is the start of this one.
        llama.length = len(cached) if prompt[: len(cached)] == cached else 0
        decoder, answer, cached = DecodeStream(), "", prompt
        for token in llama.generate(prompt[llama.length :], *sampling):
            answer += (piece := decoder.step(tokenizer, token) or "")
            print(piece, end="", flush=True)
        print()
        messages.append({"role": "assistant", "content": answer})


def main(arguments=None):
    parser = argparse.ArgumentParser(description="Chats with a Llama model.")
    parser.add_argument("question", nargs="?")
    parser.add_argument("--weights", choices=FORMS, default="bf16")
    parser.add_argument("--tokens", type=int, default=200, help="the most in an answer")
    parser.add_argument("--temperature", type=float, default=0.0, help="0 takes the likeliest")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", default=MODEL, help="a folder, or a name on the hub")
    options = parser.parse_args(arguments)
    questions = sys.stdin if options.question is None else [options.question]
    try:
        sampling = options.tokens, options.temperature, options.seed
        chat(options.model, options.weights, questions, *sampling)
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
