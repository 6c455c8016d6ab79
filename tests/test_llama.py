"""The Llama example against `transformers`, on the published weights."""

import numpy as np
import pytest
import torch
import transformers

from examples import llama
from tests.devices import unavailable
from tests.launching import count_compiles

QUESTION = "Why is the sky blue?"

pytestmark = pytest.mark.thorough


@pytest.fixture(scope="module")
def published():
    try:
        for file in "config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors":
            llama.fetch(llama.MODEL, file)
    except OSError as error:
        unavailable(
            f"{llama.MODEL} is not in the Hugging Face cache, and did not download: {error}"
        )
    return llama.MODEL


def test_f32_gives_the_greedy_tokens_and_the_other_forms_stay_near(published, capsys, monkeypatch):
    tokenizer = transformers.AutoTokenizer.from_pretrained(published)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(published, dtype=torch.float32)
    messages, answers = [], []
    for question in QUESTION, "Say it again.":
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        (tokens,) = theirs.generate(torch.tensor([prompt]), max_new_tokens=16, do_sample=False)
        answers.append(tokenizer.decode(tokens[len(prompt) :], skip_special_tokens=True))
        messages.append({"role": "assistant", "content": answers[-1]})
    monkeypatch.setattr("sys.stdin", [f"{QUESTION}\n", "\n", "Say it again.\n"])
    capsys.readouterr()
    llama.main(["--weights", "f32", "--tokens", "16"])
    assert capsys.readouterr().out == "".join(f"{x}\n" for x in answers)

    with torch.no_grad():
        exact = theirs(tokens[None]).logits[0, -8:].log_softmax(-1)
    # The bounds are on the Kullback-Leibler divergence from f32, for each of the last 8 tokens.
    for form, bound in ("bf16", 0.02), ("int8", 0.05), ("int4", 1.0):
        model, tokens = llama.Llama(published, form), list(map(int, tokens))
        steps = [model.extend(tokens[:-4], last=4), *(model.extend([x]) for x in tokens[-4:])]
        ours = torch.from_numpy(np.concatenate(steps)).log_softmax(-1)
        assert (exact.exp() * (exact - ours)).sum(-1).max() < bound

    compiles = count_compiles(monkeypatch)
    for _ in range(5):
        model.extend([5])
    assert not compiles
    with pytest.raises(ValueError, match="needs a context of"):
        model.extend([5] * 2048)


def test_tokens_are_drawn_from_the_likeliest_in_proportion():
    logits = np.zeros((1, 5000), np.float32)
    logits[0, [4000, 7]] = 2 * np.log([150, 50])
    assert llama.sample(logits, 0, 1, 2).tolist() == [4000]
    drawn = np.concatenate([llama.sample(logits, 2, 1, position) for position in range(5000)])
    assert set(drawn.tolist()) == {4000, *range(49)}
    shares = np.bincount(drawn)[[4000, 7]] / len(drawn)
    np.testing.assert_allclose(shares, np.array([150, 50]) / 248, atol=0.03)


def test_another_architecture_is_refused(tmp_path, capsys):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(SystemExit):
        llama.main([QUESTION, "--model", str(tmp_path)])
    assert "model_type='gpt2', but this needs 'llama'" in capsys.readouterr().err
