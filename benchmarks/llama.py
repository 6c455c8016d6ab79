"""The Llama example in each form of its weights, beside `transformers` and the memory's limit."""

import functools
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks import timing
from benchmarks.gpt2 import Theirs
from examples import llama
from shark_tk.gen.kernels import launcher_of
from shark_tk.kernels import attention_decoding

_PROMPT, _STEPS, _SCORED = 256, 16, 1024
_BYTES = {"f32": 4, "bf16": 2, "int8": 1, "int4": 1 / 2 + 2 / 32}  # of a weight, with its scale
_PEERS = {"f32": torch.float32, "bf16": torch.bfloat16}
_HEADER = (
    "| Weights | Prefill | Against `transformers` | Decode, each token | Against `transformers` "
    "| Against bf16 | Share of the limit | Perplexity |\n|---|" + "--:|" * 7
)


class _Ours:
    def __init__(self, form):
        self.model = llama.Llama(form=form)
        self.extend = self.model.extend

    def rewind(self, length):
        self.model.length = length
        # Real text never repeats a length, so the kernel that sees it must check each one again.
        launcher_of(attention_decoding._PARTS[None]).forget_shapes()


def _perplexity(ours, tokens):
    """By decoding, since only that rounds int4's activations."""
    ours.rewind(0)
    logits = torch.from_numpy(np.concatenate([ours.extend([token]) for token in tokens[:-1]]))
    return torch.nn.functional.cross_entropy(logits, torch.tensor(tokens[1:])).exp().item()


def _prefill(model, tokens):
    model.rewind(0)
    return model.extend(tokens[:_PROMPT])


def _decode(model, tokens):
    model.rewind(_PROMPT)
    return [model.extend([token]) for token in tokens[_PROMPT : _PROMPT + _STEPS]]


def table(rounds):
    transformers.logging.disable_progress_bar()
    text = (Path(__file__).parents[1] / "LICENSE").read_text("utf-8")
    tokens = transformers.AutoTokenizer.from_pretrained(llama.MODEL).encode(text)[:_SCORED]
    models = {(form, "ours"): _Ours(form) for form in llama.FORMS}
    models |= {(form, "peer"): Theirs(llama.MODEL, dtype) for form, dtype in _PEERS.items()}
    perplexities = {form: _perplexity(models[form, "ours"], tokens) for form in llama.FORMS}
    for work in _prefill, _decode:
        ours, peer = (np.ravel(work(models["f32", who], tokens)) for who in ("ours", "peer"))
        np.testing.assert_allclose(ours, peer, rtol=0, atol=1e-3)
    prefills, decodes = (
        {key: functools.partial(work, x, tokens) for key, x in models.items()}
        for work in (_prefill, _decode)
    )
    prefill = timing.race(prefills, rounds)
    decode, bandwidth = timing.race_with_read_bandwidth(decodes, rounds)
    weights = models["f32", "peer"].weights
    rows = [_HEADER]
    for form in llama.FORMS:
        first, step = prefill[form, "ours"], decode[form, "ours"] / _STEPS
        against = [
            f"{x[form, 'peer'] / x[form, 'ours']:.2f}" if form in _PEERS else ""
            for x in (prefill, decode)
        ]
        rows.append(
            f"| {form} | {first * 1e3:.0f} | {against[0]} | {step * 1e3:.1f} | {against[1]} "
            f"| {decode['bf16', 'ours'] / decode[form, 'ours']:.2f} "
            f"| {weights * _BYTES[form] / bandwidth / step:.2f} | {perplexities[form]:.2f} |"
        )
    return "\n".join([*rows, "", f"The read bandwidth was {bandwidth / 1e9:.1f} GB/s."])
