"""examples/gpt2.py, on a tiny model with random weights, against transformers."""

import runpy
import sys

import numpy as np
import pytest
from support.paths import ROOT

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "n_positions": 40, "n_embd": 48, "n_layer": 2, "n_head": 3}
    config = transformers.GPT2Config(**sizes, initializer_range=0.3, eos_token_id=0, bos_token_id=0)
    model = transformers.GPT2LMHeadModel(config).eval()
    for name, each in model.named_parameters():
        each.data += 0.2 * torch.randn_like(each) * ("ln" in name or "bias" in name)
    model.save_pretrained(folder)
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([], vocab_size=256, show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder, model, tokenizer, runpy.run_path(str(ROOT / "examples" / "gpt2.py"))


def test_it_prints_what_transformers_generates(tiny, monkeypatch, capsys):
    folder, model, tokenizer, example = tiny
    prompt = torch.tensor([tokenizer.encode("Grüße, world").ids])
    wanted = model.generate(prompt, max_new_tokens=20, do_sample=False, pad_token_id=0)[0].tolist()
    assert len(set(wanted[-20:])) > 3
    monkeypatch.setattr(sys, "argv", ["", "--model", str(folder), "--tokens", "20", "Grüße, world"])
    example["main"]()
    printed = capsys.readouterr()
    assert printed.out == tokenizer.decode(wanted) + "\n" and "tokens/s" in printed.err


def test_int8_weights_give_nearly_the_same_logits(tiny):
    folder, model, _, example = tiny
    wanted = model(torch.tensor([[7]])).logits[0].detach().numpy()
    error = np.abs(example["Gpt2"](folder, "int8")([7]) - wanted).max() / np.abs(wanted).max()
    assert 0 < error < 0.05


def test_a_long_prompt_and_a_missing_model_get_clear_errors(tiny, tmp_path, monkeypatch):
    for folder, words in (tiny[0], "too long: its 30 tokens and 40 more"), (tmp_path, "no config"):
        monkeypatch.setattr(sys, "argv", ["", "--model", str(folder), "x" * 30])
        with pytest.raises(SystemExit, match=words):
            tiny[3]["main"]()
