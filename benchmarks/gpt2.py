"""The GPT-2 example beside `transformers`: the same weights, tokens and logits."""

import functools

import numpy as np
import torch
import transformers

from benchmarks import timing
from examples import gpt2
from shark_tk.gen.kernels import launcher_of

_PROMPT, _STEPS = 256, 16
_HEADER = "| distilgpt2 | shark_tk | transformers | Ratio |\n|---|--:|--:|--:|"


class _Ours:
    def __init__(self):
        self._model = gpt2.GPT2()

    def extend(self, tokens):
        return self._model.extend(tokens)

    def rewind(self, length):
        self._model.length = length
        # Real text never repeats a length, so the kernel that sees it must check each one again.
        launcher_of(gpt2.DECODE[1]).forget_shapes()


class Theirs:
    """The bare forward pass, without what `generate` adds to each step."""

    def __init__(self, name, dtype=torch.float32):
        self._model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval()
        self._cache, self.weights = transformers.DynamicCache(), self._model.num_parameters()

    @torch.inference_mode()
    def extend(self, tokens):
        result = self._model(
            torch.tensor([tokens]), past_key_values=self._cache, use_cache=True, logits_to_keep=1
        )
        return result.logits[0, -1].float().numpy()

    def rewind(self, length):
        if not length:
            self._cache = transformers.DynamicCache()
        elif extra := self._cache.get_seq_length() - length:
            self._cache.crop(-extra)


def table(rounds):
    transformers.logging.disable_progress_bar()
    models = {"ours": _Ours(), "theirs": Theirs(gpt2.MODEL)}
    tokens = np.random.default_rng(0).integers(50_000, size=_PROMPT + _STEPS).tolist()

    def prefill(model):
        model.rewind(0)
        return model.extend(tokens[:_PROMPT])

    def decode(model):
        model.rewind(_PROMPT)
        return [model.extend([token]) for token in tokens[_PROMPT:]]

    rows = [_HEADER]
    for name, work, count in (
        (f"Prefill of {_PROMPT} tokens", prefill, 1),
        ("Decode after it, each token", decode, _STEPS),
    ):
        np.testing.assert_allclose(*map(work, models.values()), rtol=0, atol=1e-3)
        calls = {who: functools.partial(work, model) for who, model in models.items()}
        ours, theirs = (x / count * 1e3 for x in timing.race(calls, rounds).values())
        rows.append(f"| {name} | {ours:.1f} | {theirs:.1f} | {theirs / ours:.2f} |")
    return "\n".join(rows)
