"""The gradients of `treadle.oplib`'s operators against PyTorch's, at their kinks too."""

import math

import numpy as np
import pytest
from support.common import run

import treadle
from treadle import oplib, te

torch = pytest.importorskip("torch")
F = torch.nn.functional
pytestmark = pytest.mark.slow

KINKS = np.array([-800, -30, -3, -2, -1, -0.5, 0, 0.5, 1, 2, 3, 6, 20, 30, 800])
TIES = np.array([[[1.0, 3, 3, 0, 3], [2, 2, 2, 2, 2], [0, -1, 5, 0, 4], [3, 3, 1, 5, 5]]] * 2)
TIES[1] *= -1
ACTIVATIONS = (
    "celu elu gelu hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu relu6 selu "
    "sigmoid silu softplus softsign tanh"
)


def alike(names, library, *args, **options):
    """Our formula and PyTorch's, for each name."""

    def bound(function):
        return lambda x: function(x, *args, **options)

    return {e: (bound(getattr(oplib, e)), bound(getattr(library, e))) for e in names.split()}


def with_row(name, **options):
    """The second operand is a row of the first."""
    ours, theirs = getattr(oplib, name), getattr(F, name)
    return {name: tuple(lambda x, f=f: f(x, x[0, :, 2], **options) for f in (ours, theirs))}


GROUPS = {
    "activations": (KINKS, alike(ACTIVATIONS, F)),
    "arithmetic": (
        KINKS,
        alike("clip", torch, -1, 2)
        | alike("remainder", torch, -1.5)
        | alike("sign", torch)
        | {
            "limits": (lambda x: oplib.clip(x[7], x, x * 2), lambda x: x[7].clip(x, x * 2)),
            "where": tuple(lambda x, f=f: f(x > 0, x * x, x) for f in (oplib.where, torch.where)),
        },
    ),
    "reductions": (
        TIES,
        alike("sum prod mean amax amin logsumexp", torch, dim=2)
        | alike("var std", torch, dim=2, correction=1)
        | alike("max min", torch),
    ),
    "softmax": (np.where(TIES == 0, -math.inf, TIES), alike("softmax log_softmax", F, dim=2)),
    "pooling": (
        TIES,
        alike("max_pool1d max_pool2d avg_pool1d avg_pool2d", F, 3, 2, 1, ceil_mode=True)
        | alike("adaptive_max_pool1d adaptive_max_pool2d adaptive_avg_pool2d", F, 3),
    ),
    "norms": (
        TIES,
        alike("layer_norm rms_norm", F, [5])
        | alike("instance_norm", F)
        | alike("group_norm", F, 2)
        | alike("batch_norm", F, None, None, training=True)
        | with_row("prelu"),
    ),
    "shapes": (
        TIES,
        alike("flip", torch, [0, 2])
        | alike("swapaxes", torch, 0, 2)
        | alike("broadcast_to", torch, (3, 2, 4, 5))
        | alike("flatten", torch)
        | {
            "stack": tuple(lambda x, f=f: f([x, x * x], 1) for f in (oplib.stack, torch.stack)),
            "linear": tuple(
                lambda x, f=f: f(x, x[0], x[1, :, 0]) for f in (oplib.linear, F.linear)
            ),
        }
        | {
            mode: (
                lambda x, mode=mode: oplib.pad(x, [(0, 0), (2, 1), (1, 3)], mode),
                lambda x, name=name: F.pad(x, (1, 3, 2, 1), name),
            )
            for mode, name in {
                "edge": "replicate",
                "reflect": "reflect",
                "wrap": "circular",
            }.items()
        },
    ),
}


@pytest.mark.parametrize("group", GROUPS)
def test_gradients_follow_pytorch(group, rng):
    data, pairs = GROUPS[group]
    x, leaf = te.placeholder(data.shape, "float64"), torch.tensor(data, requires_grad=True)
    given, found, expected = {x: data}, [], []
    for ours, theirs in pairs.values():
        output, result = treadle.jit(ours)(x), theirs(leaf)
        given[head := te.placeholder(output.shape, "float64")] = np.array(rng.random(result.shape))
        found += te.gradient(output, x, head)
        expected.append(torch.autograd.grad(result, leaf, torch.tensor(given[head]))[0].numpy())
    kernel = treadle.build(te.create_schedule([each.op for each in found]), [*given, *found])
    for name, ours, theirs in zip(
        pairs, run(kernel, given.values(), *expected), expected, strict=True
    ):
        np.testing.assert_allclose(ours, theirs, 1e-7, 1e-10, equal_nan=False, err_msg=name)


def test_softplus_is_curved_at_zero():
    x = te.placeholder((1,), "float64")
    (slope,) = te.gradient(te.sum(oplib.softplus(x)), x)
    (curvature,) = te.gradient(te.sum(slope), x)
    kernel = treadle.build(te.create_schedule(curvature.op), [x, curvature])
    np.testing.assert_allclose(run(kernel, [np.zeros(1)], np.zeros(1)), [0.25])
