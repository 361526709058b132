"""What language models need: attention, quantised products, and GPT-2. Results are checked first.

pip install ".[bench]"
python benchmarks/language.py attention memory products gpt2
"""

import argparse
import functools
import math
import os
import re
import runpy
import statistics
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from operators.timing import in_turn

import treadle
from treadle import oplib, te

GPT2 = Path(__file__).parents[1] / "examples" / "gpt2.py"
WINDOW = 128


def report(label, calls, rounds):
    """The first call's speed-up over the fastest of the others, as a median over the rounds."""
    own, *others = (times := in_turn(calls, rounds)).values()
    ratios = [min(rest) / first for first, *rest in zip(own, *others, strict=True)]
    spent = ", ".join(f"{name} {1e3 * statistics.median(e):.4g}" for name, e in times.items())
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"{label:52}{statistics.median(ratios):.2f}x ({spread}); ms: {spent}", flush=True)


@treadle.jit
def causal(q, k, v):
    dots = q @ k.mT / math.sqrt(q.shape[-1])
    scores = te.compute(
        dots.shape, lambda h, i, j: te.if_then_else(j <= i, dots[h, i, j], -math.inf)
    )
    return oplib.softmax(scores) @ v


@treadle.jit
def windowed(q, k, v, slopes):
    (heads, n, width), group = q.shape, q.shape[0] // k.shape[0]
    d, t = te.reduce_axis((0, width)), te.reduce_axis((0, n))
    dots = te.compute((heads, n, n), lambda h, i, j: te.sum(q[h, i, d] * k[h // group, j, d], d))

    def score(h, i, j):
        biased = dots[h, i, j] / math.sqrt(width) + slopes[h] * (j - i)
        return te.if_then_else((j <= i) & (i - j < WINDOW), biased, -math.inf)

    weights = oplib.softmax(te.compute(dots.shape, score))
    return te.compute(q.shape, lambda h, i, c: te.sum(weights[h, i, t] * v[h // group, t, c], t))


def sdpa(q, k, v, **options):
    return F.scaled_dot_product_attention(q[None], k[None], v[None], **options)[0]


def windowed_peers(slopes, n, trains):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    gap = torch.arange(n) - torch.arange(n)[:, None]
    mask = (slopes[:, None, None] * gap).masked_fill((gap > 0) | (gap <= -WINDOW), -math.inf)
    peers = {"PyTorch": functools.partial(sdpa, attn_mask=mask[None], enable_gqa=True)}
    # FlexAttention has no backward pass on a CPU.
    if not trains:
        blocks = create_block_mask(
            lambda b, h, i, j: (j <= i) & (i - j < WINDOW), None, None, n, n, "cpu"
        )
        flex = torch.compile(flex_attention, dynamic=False)
        options = {"score_mod": lambda s, b, h, i, j: s + slopes[h] * (j - i), "block_mask": blocks}
        peers["FlexAttention"] = lambda *e: flex(*(a[None] for a in e), enable_gqa=True, **options)[
            0
        ]
    return peers


def with_gradients(function, leaves, head):
    result = function(*leaves)
    return result.detach(), *(torch.autograd.grad(result, leaves, head) if head is not None else ())


def attention(options):
    slopes = 2.0 ** -torch.arange(1, 9)
    for name in "causal", "window, ALiBi and grouped heads":
        for n, trains in (1024, False), (4096, False), (1024, True), (4096, True):
            if name == "causal":
                heads = 8, 8, 8
                functions = {"Treadle": causal, "PyTorch": functools.partial(sdpa, is_causal=True)}
            else:
                heads, own = (8, 2, 2), functools.partial(windowed, slopes=slopes)
                functions = {"Treadle": own, **windowed_peers(slopes, n, trains)}
            leaves = [torch.randn(each, n, 64, requires_grad=trains) for each in heads]
            head = torch.randn(8, n, 64) if trains else None
            calls = {
                who: functools.partial(with_gradients, each, leaves, head)
                for who, each in functions.items()
            }
            own, *others = (call() for call in calls.values())
            for each in others:
                torch.testing.assert_close(own, each, atol=1e-4, rtol=1e-4)
            report(f"{name}, {n}{', backward too' * trains}", calls, options.rounds)


def memory(options):
    """Linux only. The peak includes the arguments, the result and all their gradients."""

    def resident(field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    leaves = [torch.randn(4, 16384, 64, requires_grad=True) for _ in range(3)]
    head = torch.randn_like(leaves[0])
    with_gradients(causal, leaves, head)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    with_gradients(causal, leaves, head)
    peak = resident("VmHWM") - before + 4 * head.nbytes
    print(
        f"peak memory at length 16384: {peak / (6 * head.nbytes):.2f}x the arguments and gradients"
    )


def dequantized(values, scales, bits):
    rows, columns = values.shape[0], values.shape[1] * 8 // bits
    group = columns // scales.shape[1]

    def element(i, k):
        whole = values[i, k] if bits == 8 else (values[i, k // 2] >> k % 2 * 4 & 15) - 8
        return whole.astype("float32") * scales[i, k // group]

    return te.compute((rows, columns), element)


def products(options):
    n, group = 4096, 128
    w, x, scales = torch.randn(n, n), torch.randn(n), torch.rand(n, n // group)
    eights = torch.randint(-128, 128, (n, n), dtype=torch.int8)
    fours = torch.randint(0, 256, (n, n // 2), dtype=torch.uint8)
    nibbles = torch.stack([fours & 15, fours >> 4], -1).view(n, n) - 8.0
    plain = treadle.jit(lambda w, x: w.astype("float32") @ x)
    scaled = treadle.jit(lambda w, scales, x, bits: dequantized(w, scales, bits) @ x)
    wide = scales.repeat_interleave(group, 1)
    for name, call, exact in [
        ("bfloat16", functools.partial(plain, half := w.bfloat16(), x), half),
        ("int8", functools.partial(scaled, eights, scales, x, 8), eights * wide),
        ("4-bit", functools.partial(scaled, fours, scales, x, 4), nibbles * wide),
    ]:
        wanted = exact.double() @ x.double()
        assert (call() - wanted).abs().max() < 1e-5 * wanted.abs().max()
        calls = {name: call, "float32": functools.partial(plain, w, x)}
        report(f"matrix times vector, {name} weights", calls, options.rounds)
    a, b = eights[:1024, :1024].clone(), eights[-1024:, -1024:].clone()
    whole = treadle.jit(lambda a, b: a.astype("int32") @ b.astype("int32"))
    assert torch.equal(whole(a, b).double(), a.double() @ b.double())
    calls = {
        "int8": functools.partial(whole, a, b),
        "float32": functools.partial(plain, a.float(), b.float()),
    }
    report("1024 x 1024 x 1024, int8 into int32", calls, options.rounds)


def gpt2(options):
    import transformers

    example = runpy.run_path(str(GPT2))
    folder = example["snapshot_download"](options.model, allow_patterns=example["FILES"])
    models = {each: example["Gpt2"](folder, each) for each in ("float32", "int8")}
    peer = transformers.GPT2LMHeadModel.from_pretrained(folder).eval()
    tokenizer = example["Tokenizer"].from_file(f"{folder}/tokenizer.json")
    text = tokenizer.encode(options.text.read_text()).ids[:512]

    def theirs(prompt, count):
        limits = {"max_new_tokens": count, "min_new_tokens": count, "pad_token_id": 0}
        given = torch.tensor([prompt])
        return peer.generate(given, do_sample=False, **limits)[0, len(prompt) :].tolist()

    def ours(weights, prompt, count):
        return list(models[weights].generate(prompt, count))

    for label, prompt, count in ("64 tokens", text[:8], 64), (f"a prompt of {len(text)}", text, 1):
        assert ours("float32", prompt, count) == theirs(prompt, count)
        for weights in models:
            calls = {
                "Treadle": functools.partial(ours, weights, prompt, count),
                "transformers": functools.partial(theirs, prompt, count),
            }
            report(f"{label}, {weights} weights", calls, options.rounds)
    for weights, model in models.items():
        logits = torch.from_numpy(np.asarray(model(text, last=len(text))))
        loss = F.cross_entropy(logits[:-1], torch.tensor(text[1:]))
        print(f"loss with {weights} weights: {loss:.4f}")


def main():
    sections = {each.__name__: each for each in (attention, memory, products, gpt2)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="+", choices=sections)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--text", type=Path, default=GPT2.parents[1] / "CONTRIBUTING.md")
    options = parser.parse_args()
    os.environ["TREADLE_NUM_THREADS"] = str(options.threads)
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    for name in options.sections:
        sections[name](options)


if __name__ == "__main__":
    main()
