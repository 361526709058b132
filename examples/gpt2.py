"""GPT-2, with every layer a `treadle.jit` formula. It prints a prompt's greedy continuation.

pip install "treadle[examples]"
python examples/gpt2.py --model distilbert/distilgpt2 --tokens 40 "Some prompt"
"""

import argparse
import json
import math
import statistics
import sys
import time
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import treadle
from treadle import oplib, te

FILES = ["config.json", "model.safetensors", "tokenizer.json"]
# The settings that these formulas assume, which are the defaults of GPT-2's config.
SETTINGS = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
}


def matrix(weight):
    """A weight is its float32 values, or int8 ones with a scale for each group in a row."""
    if len(weight) == 1:
        return weight[0]
    values, scales = weight
    group = values.shape[1] // scales.shape[1]
    return te.compute(values.shape, lambda n, k: values[n, k] * scales[n, k // group])


def normalized(x, norm, eps):
    return oplib.layer_norm(x, x.shape[-1:], *norm, eps=eps)


@treadle.jit
def embed(tokens, words, positions):
    table = matrix(words)
    return te.compute(positions.shape, lambda i, c: table[tokens[i], c] + positions[i, c])


@treadle.jit
def queries_keys_values(x, norm, weight, bias, heads, eps):
    mixed = normalized(x, norm, eps) @ matrix(weight).T + bias
    (rows, width), size = x.shape, x.shape[1] // heads

    def part(first):
        return te.compute((heads, rows, size), lambda h, i, d: mixed[i, first + h * size + d])

    return part(0), part(width), part(2 * width)


@treadle.jit(dynamic={"k": 1, "v": 1})
def attend(x, q, k, v, weight, bias):
    (_, rows, size), seen = q.shape, k.shape[1]
    dots = q @ k.mT / math.sqrt(size)
    scores = te.compute(
        dots.shape, lambda h, i, j: te.if_then_else(j <= i + seen - rows, dots[h, i, j], -math.inf)
    )
    mixed = oplib.softmax(scores) @ v
    joined = te.compute(x.shape, lambda i, c: mixed[c // size, i, c % size])
    return x + joined @ matrix(weight).T + bias


@treadle.jit
def feed_forward(x, norm, up, up_bias, down, down_bias, eps):
    hidden = oplib.gelu(normalized(x, norm, eps) @ matrix(up).T + up_bias, approximate="tanh")
    return x + hidden @ matrix(down).T + down_bias


@treadle.jit
def logits(x, norm, words, eps):
    return normalized(x, norm, eps) @ matrix(words).T


@treadle.jit
def quantize(w):
    (rows, width), group = w.shape, math.gcd(int(w.shape[1]), 64)
    k = te.reduce_axis((0, group))
    top = te.compute((rows, width // group), lambda n, g: te.max(abs(w[n, g * group + k]), axis=k))
    scales = te.max(top, 1e-30) / 127
    values = te.compute(w.shape, lambda n, c: te.round(w[n, c] / scales[n, c // group]))
    return values.astype("int8"), scales


class Gpt2:
    def __init__(self, folder, weights="float32"):
        self.config = config = json.loads(Path(folder, "config.json").read_bytes())
        for name, wanted in SETTINGS.items():
            if config.get(name, wanted) != wanted:
                raise ValueError(f"its {name} is {config[name]}, and this program needs {wanted}")
        stored = load_file(Path(folder, "model.safetensors"))
        stored = {name.removeprefix("transformer."): each for name, each in stored.items()}

        def vector(name):
            return stored[name].astype("float32", copy=False)

        def weight(name, transposed=True):
            # A product with one row goes fastest along the rows of the weight.
            values = np.ascontiguousarray(stored.pop(name).T if transposed else stored[name], "f4")
            return quantize(values) if weights == "int8" else (values,)

        def norm(name):
            return vector(f"{name}.weight"), vector(f"{name}.bias")

        def linear(name):
            return weight(f"{name}.weight"), vector(f"{name}.bias")

        self.words, self.positions = weight("wte.weight", False), vector("wpe.weight")
        self.head = weight("lm_head.weight", False) if "lm_head.weight" in stored else self.words
        self.norm, self.layers = norm("ln_f"), []
        for h in (f"h.{at}" for at in range(config["n_layer"])):
            mix = norm(f"{h}.ln_1"), *linear(f"{h}.attn.c_attn"), config["n_head"]
            feed = norm(f"{h}.ln_2"), *linear(f"{h}.mlp.c_fc"), *linear(f"{h}.mlp.c_proj")
            self.layers.append((mix, linear(f"{h}.attn.c_proj"), feed))
        (length, width), heads = self.positions.shape, config["n_head"]
        self.cache = np.empty((len(self.layers), 2, heads, length, width // heads), "float32")
        self.eps = config.get("layer_norm_epsilon", 1e-5)

    def __call__(self, tokens, start=0, last=1):
        """The logits after the `last` few of these tokens, which follow `start` earlier ones."""
        end = start + len(tokens)
        x = embed(np.array(tokens), self.words, self.positions[start:end])
        for at, (mix, project, feed) in enumerate(self.layers):
            k, v = self.cache[at]
            new = None, k[:, start:end], v[:, start:end]
            q, _, _ = queries_keys_values(x, *mix, self.eps, out=new)
            if at == len(self.layers) - 1:
                # Later tokens need only the keys and values of the other rows.
                x, q = x[-last:], q[:, -last:].copy()
            x = feed_forward(attend(x, q, k[:, :end], v[:, :end], *project), *feed, self.eps)
        return logits(x, self.norm, self.head, self.eps)

    def generate(self, prompt, count):
        tokens, start = list(prompt), 0
        for _ in range(count):
            tokens, start = [int(self(tokens, start).argmax())], start + len(tokens)
            yield tokens[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name, or a folder")
    parser.add_argument("--tokens", type=int, default=40, help="how many to add, at most")
    parser.add_argument("--weights", choices=["float32", "int8"], default="float32")
    options = parser.parse_args()
    if options.tokens < 0:
        parser.error("--tokens cannot be negative")
    if options.prompt.encode(errors="replace").decode() != options.prompt:
        parser.error("the prompt is not valid text in this terminal's encoding")
    try:
        folder = options.model
        if not Path(folder).is_dir():
            folder = snapshot_download(folder, allow_patterns=FILES)
        if missing := [name for name in FILES if not Path(folder, name).is_file()]:
            raise FileNotFoundError(f"it has no {missing[0]}")
        tokenizer = Tokenizer.from_file(str(Path(folder, "tokenizer.json")))
        model = Gpt2(folder, options.weights)
    except Exception as error:  # The hub, safetensors and tokenizers share no narrower class.
        sys.exit(f"cannot load the model {options.model} from a folder or the hub: {error!r}")
    stop, limit = model.config.get("eos_token_id"), len(model.positions)
    prompt = tokenizer.encode(options.prompt).ids or [model.config.get("bos_token_id") or 0]
    if len(prompt) + options.tokens > limit:
        sys.exit(
            f"the prompt is too long: its {len(prompt)} tokens and {options.tokens} more exceed "
            f"the model's {limit} positions"
        )
    print(options.prompt, end="", flush=True)
    tokens, shown, times = [], "", [time.perf_counter()]
    for token in model.generate(prompt, options.tokens):
        times.append(time.perf_counter())
        if token == stop:
            break
        tokens.append(token)
        # A character may take several tokens.
        text = tokenizer.decode(tokens).rstrip("\ufffd")
        print(text[len(shown) :], end="", flush=True)
        shown = text
    print(tokenizer.decode(tokens)[len(shown) :])
    if steps := np.diff(times).tolist():
        # The median leaves out the few steps that compile.
        speed = 1 / statistics.median_low(steps[1:] or steps)
        print(f"first token after {steps[0]:.2f} s, then {speed:.1f} tokens/s", file=sys.stderr)


if __name__ == "__main__":
    main()
