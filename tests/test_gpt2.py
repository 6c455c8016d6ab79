"""The GPT-2 example against `transformers`, on the published weights."""

import itertools

import numpy as np
import pytest
import torch
import transformers

from examples import gpt2
from tests.devices import unavailable
from tests.launching import count_compiles, run_python

PROMPT = "In a distant future, the city of"
CONTEXT = 1024

pytestmark = pytest.mark.thorough


@pytest.fixture(scope="module")
def published():
    try:
        for file in ("config.json", "tokenizer.json", "model.safetensors"):
            gpt2.fetch(gpt2.MODEL, file)
    except OSError as error:
        unavailable(f"{gpt2.MODEL} is not in the Hugging Face cache, and did not download: {error}")
    return gpt2.MODEL


@pytest.fixture(scope="module")
def ours(published):
    return gpt2.GPT2(published)


@pytest.fixture(scope="module")
def theirs(published):
    return transformers.AutoModelForCausalLM.from_pretrained(published).eval()


@pytest.fixture(scope="module")
def tokenizer(published):
    return transformers.AutoTokenizer.from_pretrained(published)


def greedy(model, prompt, count):
    """The new tokens, and the logits that chose each."""
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    result = model.generate(torch.tensor([prompt]), max_new_tokens=count, **options)
    return result.sequences[0, len(prompt) :].tolist(), torch.cat(result.logits).numpy()


@pytest.mark.parametrize("text", [PROMPT, "The"])
def test_greedy_tokens_and_logits(ours, theirs, tokenizer, text):
    prompt = tokenizer.encode(text)
    tokens, logits = greedy(theirs, prompt, 24)
    assert list(ours.generate(prompt, 24)) == tokens
    ours.reset()
    steps = [prompt, *([token] for token in tokens[:-1])]
    np.testing.assert_allclose([ours.extend(step) for step in steps], logits, rtol=0, atol=1e-3)


def test_every_length_is_right_and_compiles_nothing_new(ours, theirs, monkeypatch, tmp_path):
    list(ours.generate([1, 2], 2))
    monkeypatch.setenv("SHARK_TK_CACHE_DIR", str(tmp_path))  # so that no earlier run hides one
    compiles = count_compiles(monkeypatch)
    tokens = np.random.default_rng(0).integers(50_257, size=CONTEXT).tolist()
    # Where each call ends: whole prompts, then one sequence that grows by rows and by blocks.
    runs = [[1], [3], [64], [65], [257, 258, 259, 300, 319, 320, 321, CONTEXT - 1, CONTEXT]]
    logits = []
    for ends in runs:
        ours.reset()
        logits += [ours.extend(tokens[a:b]) for a, b in itertools.pairwise([0, *ends])]
    with torch.inference_mode():
        positions = torch.tensor([end - 1 for ends in runs for end in ends])
        expected = theirs(torch.tensor([tokens]), logits_to_keep=positions).logits[0]
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-3)
    assert compiles == []
    with pytest.raises(ValueError, match="context of 1025 tokens, but the model's is 1024"):
        ours.extend([0])


def test_refusals_leave_the_sequence_as_it_was(ours):
    ours.reset()
    ours.extend([7, 8])
    for tokens in ([], [-1], [50_257], [0] * (CONTEXT - 1)):
        with pytest.raises(ValueError, match="the model"):
            ours.extend(tokens)
        assert ours.length == 2
    with pytest.raises(ValueError, match="context of 1025 tokens"):
        next(ours.generate([0] * 1000, 26))


def test_a_model_of_another_size_in_a_folder(tmp_path):
    torch.manual_seed(0)
    sizes = {"n_embd": 192, "n_head": 3, "n_layer": 2, "n_inner": 500, "vocab_size": 301}
    config = transformers.GPT2Config(**sizes, initializer_range=0.2, bos_token_id=0, eos_token_id=0)
    theirs = transformers.GPT2LMHeadModel(config).eval()
    theirs.save_pretrained(tmp_path)
    ours, tokens = gpt2.GPT2(tmp_path), list(range(70))
    with torch.inference_mode():
        expected = theirs(torch.tensor([tokens])).logits[0, -2:]
    logits = [ours.extend(tokens[:-1]), ours.extend(tokens[-1:])]
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-3)


def test_the_command_refuses_what_it_cannot_run(tmp_path, capsys):
    with pytest.raises(SystemExit):
        gpt2.main(["--model", str(tmp_path)])
    assert "config.json" in capsys.readouterr().err
    transformers.GPT2Config(activation_function="relu").save_pretrained(tmp_path)
    with pytest.raises(SystemExit):
        gpt2.main(["--model", str(tmp_path)])
    assert "activation_function='relu'" in capsys.readouterr().err


def test_the_command_needs_no_pytorch(theirs, tokenizer, tmp_path):
    script = """
        import sys
        sys.modules["torch"] = None
        from examples import gpt2
        gpt2.main()
    """
    prompt = tokenizer.encode(PROMPT)
    expected = tokenizer.decode(prompt + greedy(theirs, prompt, 5)[0])
    assert run_python(tmp_path, script, PROMPT, "--tokens", "5") == expected
