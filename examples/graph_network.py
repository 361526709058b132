"""Train a graph attention network, whose layers are three formulas, beside a plain PyTorch twin.

    python examples/graph_network.py cora.mtx

The graph is any square Matrix Market file, in which row i lists the nodes that i listens to. Such
a file has no labels or features, so they are made up: a node's class is that of the nearest of a
few random nodes, and its features are that class under much noise.
"""

import argparse
import copy
import sys
from typing import NamedTuple

import numpy as np
import scipy.io
import scipy.sparse
import torch
from scipy.sparse.csgraph import dijkstra
from torch.nn import functional

import treadle
from treadle import oplib, te

CLASSES, FEATURES, HEADS, WIDTH = 4, 16, 4, 8
SLOPE = 0.2


class Graph(NamedTuple):
    """Edges sorted by row. Those of row i are `starts[i]` to `starts[i + 1]`."""

    starts: torch.Tensor
    rows: torch.Tensor
    columns: torch.Tensor


@treadle.jit
def edge_scores(listening, speaking, rows, columns):
    """A score for each edge and head, from one for each of its ends."""

    def score(e, h):
        return oplib.leaky_relu(listening[rows[e], h] + speaking[columns[e], h], SLOPE)

    return te.compute((rows.shape[0], listening.shape[1]), score)


def reduce_rows(reducer, values, starts):
    def element(i, h):
        e = te.reduce_axis((starts[i], starts[i + 1]))
        return reducer(values[e, h], axis=e)

    return te.compute((starts.shape[0] - 1, values.shape[1]), element)


@treadle.jit
def edge_softmax(scores, starts, rows):
    """A softmax over each row's edges. The shift by the maximum cancels, so it has no gradient."""
    top = te.stop_gradient(reduce_rows(te.max, scores, starts))
    power = te.compute(scores.shape, lambda e, h: te.exp(scores[e, h] - top[rows[e], h]))
    total = reduce_rows(te.sum, power, starts)
    return te.compute(scores.shape, lambda e, h: power[e, h] / total[rows[e], h])


@treadle.jit
def aggregate(weights, values, starts, columns):
    """The weighted sum of each node's neighbours."""

    def element(i, h, f):
        e = te.reduce_axis((starts[i], starts[i + 1]))
        return te.sum(weights[e, h] * values[columns[e], h, f], axis=e)

    return te.compute((starts.shape[0] - 1, *values.shape[1:]), element)


def attend(graph, scores, values):
    weights = edge_softmax(scores, graph.starts, graph.rows)
    return aggregate(weights, values, graph.starts, graph.columns)


def torch_edge_scores(listening, speaking, rows, columns):
    ends = listening.index_select(0, rows) + speaking.index_select(0, columns)
    return functional.leaky_relu(ends, SLOPE)


def torch_attend(graph, scores, values):
    rows, zeros = graph.rows, scores.new_zeros(values.shape[:2])
    index = rows[:, None].expand_as(scores)
    top = zeros.scatter_reduce(0, index, scores.detach(), "amax", include_self=False)
    power = (scores - top.index_select(0, rows)).exp()
    weights = power / zeros.index_add(0, rows, power).index_select(0, rows)
    messages = weights[..., None] * values.index_select(0, graph.columns)
    return torch.zeros_like(values).index_add(0, rows, messages)


TREADLE, TORCH = (edge_scores, attend), (torch_edge_scores, torch_attend)


class Attention(torch.nn.Module):
    def __init__(self, inputs, heads, width):
        super().__init__()
        self.linear = torch.nn.Linear(inputs, heads * width, bias=False)
        self.ends = torch.nn.Parameter(torch.randn(2, 1, heads, width) / width)

    def forward(self, graph, features, operators):
        score, mix = operators
        values = self.linear(features).unflatten(1, self.ends.shape[2:])
        listening, speaking = (values * self.ends).sum(3)
        return mix(graph, score(listening, speaking, graph.rows, graph.columns), values)


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = Attention(FEATURES, HEADS, WIDTH)
        self.second = Attention(HEADS * WIDTH, HEADS, WIDTH)
        self.classify = torch.nn.Linear(HEADS * WIDTH, CLASSES)

    def forward(self, graph, features, operators):
        for layer in self.first, self.second:
            features = functional.elu(layer(graph, features, operators).flatten(1))
        return self.classify(features)


def read_links(path):
    """The matrix's pattern, with a link from each node to itself."""
    matrix = scipy.sparse.csr_array(scipy.io.mmread(path))
    if matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"a graph's matrix is square, but this one has the shape {matrix.shape}")
    return (matrix != 0) + scipy.sparse.identity(matrix.shape[0], bool, "csr")


def graph_of(links):
    rows = np.repeat(np.arange(links.shape[0]), np.diff(links.indptr))
    return Graph(*(torch.from_numpy(each).long() for each in (links.indptr, rows, links.indices)))


def made_up_task(links):
    """Features and labels."""
    random, nodes = np.random.default_rng(0), links.shape[0]
    centres = random.permutation(nodes)[: 2 * CLASSES]
    distances = dijkstra(links, directed=False, indices=centres, unweighted=True)
    labels = distances.argmin(0) % CLASSES
    features = np.eye(CLASSES, FEATURES)[labels] + random.normal(size=(nodes, FEATURES))
    return torch.from_numpy(features).float(), torch.from_numpy(labels)


def training(model, graph, features, labels, operators):
    """Each step's loss on the even nodes, and accuracy on the odd ones."""
    optimiser = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
    while True:
        optimiser.zero_grad()
        scores = model(graph, features, operators)
        loss = functional.cross_entropy(scores[::2], labels[::2])
        loss.backward()
        optimiser.step()
        yield loss.item(), (scores.argmax(1) == labels)[1::2].float().mean().item()


def show_progress(done, total, text):
    bar = ("#" * (30 * done // total)).ljust(30, ".")
    print(f"\r[{bar}] {done}/{total} {text}", end="\n" * (done == total), file=sys.stderr)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("graph", help="a Matrix Market file")
    parser.add_argument("--steps", type=int, default=60)
    options = parser.parse_args(arguments)
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    try:
        links = read_links(options.graph)
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {options.graph}: {error}")
    torch.manual_seed(0)
    model, task = Network(), (graph_of(links), *made_up_task(links))
    ours, twin = training(model, *task, TREADLE), training(copy.deepcopy(model), *task, TORCH)
    history = []
    for step in range(1, options.steps + 1):
        (loss, accuracy), (expected, _) = next(ours), next(twin)
        np.testing.assert_allclose(loss, expected, rtol=1e-3, atol=1e-4)
        history.append(f"loss {loss:.3f}, {accuracy:4.0%} of unlabelled nodes right")
        show_progress(step, options.steps, history[-1])
    print(f"At first: {history[0]}\nAt last:  {history[-1]}")
    print("The losses match those of the PyTorch twin.")


if __name__ == "__main__":
    main()
