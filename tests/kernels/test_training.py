"""A small transformer, made of the library's functions or of PyTorch's."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

from shark_tk import kernels
from tests.kernels import references

WORDS, WIDTH, HEADS, HIDDEN = 11, 128, 2, 96


class Transformer(torch.nn.Module):
    def __init__(self, library):
        super().__init__()
        self.library = library
        matrices = {
            "words": (WORDS, WIDTH),
            "qkv": (3 * WIDTH, WIDTH),
            "mix": (WIDTH, WIDTH),
            "up": (WIDTH, HIDDEN),
            "down": (HIDDEN, WIDTH),
        }
        values = references.normal(torch.float32, *matrices.values())
        for name, value in zip(matrices, values, strict=True):
            setattr(self, name, torch.nn.Parameter(value * WIDTH**-0.5))
        self.gain = torch.nn.Parameter(torch.ones(WIDTH))
        self.shift = torch.nn.Parameter(torch.zeros(WIDTH))
        self.bias = torch.nn.Parameter(torch.zeros(HIDDEN))

    def forward(self, tokens):
        ops, x = self.library, self.words[tokens]
        qkv = ops.matmul(ops.layernorm(x, self.gain, self.shift), self.qkv, transpose_b=True)
        q, k, v = qkv.unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = ops.attention(q, k, v, causal=True).transpose(1, 2).flatten(2)
        x = ops.add(x, ops.matmul(attended, self.mix))
        hidden = ops.matmul(ops.layernorm(x, self.gain, self.shift), self.up, self.bias, gelu=True)
        x = ops.add(x, ops.matmul(ops.softmax(hidden), self.down))
        logits = ops.matmul(x, self.words, transpose_b=True)
        return ops.sum(ops.cross_entropy(logits, (3 * tokens + 1) % WORDS)) / tokens.numel()


def batch(step):
    generator = torch.Generator().manual_seed(step)
    return torch.randint(WORDS, (2 + step % 3, 9 + step), generator=generator)


def train(model, steps):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.5), []
    for step in range(steps):
        optimizer.zero_grad()
        losses.append(model(batch(step)))
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach()


@pytest.mark.thorough
def test_the_loss_follows_pytorchs():
    ours, theirs = Transformer(kernels), Transformer(references)
    losses = train(ours, 40)
    assert_close(losses, train(theirs, 40), rtol=1e-4, atol=1e-6)
    assert losses[-1] < losses[0] / 20
    assert_close(dict(ours.named_parameters()), dict(theirs.named_parameters()))


@pytest.mark.thorough
def test_one_compiled_graph_trains_on_every_size():
    graphs = CompileCounterWithBackend("aot_eager")
    model = torch.compile(Transformer(kernels), backend=graphs, fullgraph=True, dynamic=True)
    assert_close(train(model, 6), train(Transformer(references), 6), rtol=1e-4, atol=1e-6)
    assert graphs.frame_count == 1


def test_an_exported_sum_of_a_view_serves_every_size():
    class Total(torch.nn.Module):
        def forward(self, x):
            return kernels.sum(x[:, ::2])

    sizes = [{0: torch.export.Dim("rows")}]
    program = torch.export.export(Total(), (torch.ones(3, 8),), dynamic_shapes=sizes, strict=True)
    assert program.module()(torch.ones(200, 8)) == 800


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.thorough
def test_an_exported_model_serves_every_size(strict):
    sizes = [{0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=4096)}]
    program = torch.export.export(
        Transformer(kernels), (batch(1),), dynamic_shapes=sizes, strict=strict
    )
    for tokens in batch(0), batch(200):
        assert_close(program.module()(tokens), Transformer(references)(tokens))
