"""Train a graph-convolution layer in PyTorch, with a sparse product as a custom operator."""

import numpy as np
import scipy.sparse
import torch

import treadle
from treadle import te


def sparse_product(prefix, dense, name):
    """A CSR matrix times `dense`: the matrix's three arrays, and the product."""
    nodes, edges = dense.shape[0], te.var("edges")
    starts = te.placeholder((nodes + 1,), "int32", name=f"{prefix}starts")
    columns = te.placeholder((edges,), "int32", name=f"{prefix}columns")
    weights = te.placeholder((edges,), name=f"{prefix}weights")

    def cell(row, f):
        k = te.reduce_axis((starts[row], starts[row + 1]), name="k")
        return te.sum(weights[k] * dense[columns[k], f], axis=k)

    return [starts, columns, weights], te.compute(dense.shape, cell, name=name)


def build(inputs, product):
    s = te.create_schedule(product.op)
    row, feature = product.op.axis
    group, lane = s[product].split(feature, 8)
    s[product].reorder(row, group, *product.op.reduce_axis, lane)
    s[product].parallel(row)
    s[product].vectorize(lane)
    return treadle.build(s, [*inputs, product], name=product.name)


# The gradient of A @ X is A.T @ grad. Names tie the backward kernel's arguments to the forward's,
# so the forward kernel also lists the transpose, which it does not read.
shape = te.var("nodes"), te.var("width")
features, grad_mixed = (te.placeholder(shape, name=name) for name in ("features", "grad_mixed"))
matrix, mixed = sparse_product("", features, "mixed")
transpose, grad_features = sparse_product("transposed_", grad_mixed, "grad_features")
spmm = treadle.torch.custom_op(
    build([*matrix, *transpose, features], mixed),
    backward=build([*transpose, grad_mixed], grad_features),
)

# Four communities, whose nodes mostly link to each other. A node's own features are mostly noise.
random, nodes, classes = np.random.default_rng(0), 600, 4
labels = random.integers(classes, size=nodes)
links = random.random((nodes, nodes)) < np.where(labels[:, None] == labels, 0.1, 0.005)
links |= np.eye(nodes, dtype=bool)
means = scipy.sparse.csr_array(links / links.sum(1, keepdims=True), dtype="float32")
graph = [
    torch.from_numpy(array)
    for each in (means, means.T.tocsr())
    for array in (each.indptr, each.indices, each.data)
]
inputs = torch.from_numpy(np.eye(classes, 19)[labels] + random.normal(size=(nodes, 19))).float()
labels, known, unknown = torch.from_numpy(labels), slice(0, 200), slice(200, None)

torch.manual_seed(0)
layer = torch.nn.Linear(19, classes)
optimiser = torch.optim.SGD(layer.parameters(), lr=2.0)
for step in range(61):
    optimiser.zero_grad()
    scores = spmm(*graph, layer(inputs))
    loss = torch.nn.functional.cross_entropy(scores[known], labels[known])
    loss.backward()
    if step % 20 == 0:
        dense_scores = torch.from_numpy(means.toarray()) @ layer(inputs)
        dense_loss = torch.nn.functional.cross_entropy(dense_scores[known], labels[known])
        torch.testing.assert_close(
            layer.weight.grad, *torch.autograd.grad(dense_loss, layer.weight)
        )
        accuracy = (scores.argmax(1) == labels)[unknown].float().mean().item()
        print(f"step {step:2}: loss {loss.item():.3f}, {accuracy:.0%} of unlabelled nodes right")
    optimiser.step()
print("The gradients match those of PyTorch's dense product.")
