"""Spaces of configurations, against plain enumeration."""

import itertools
import math
import random
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import treadle
from treadle import te, tune
from treadle.errors import TuningError
from treadle.tune.space import ConfigSpace, FallbackConfigEntity, SplitEntity, shuffled


def values(space, name="knob"):
    knob = space.space_map[name]
    found = [each.value for each in knob.entities]
    assert [knob.position(each) for each in knob.entities] == list(range(len(knob)))
    return found


def splits(extent, policy="factors", **options):
    space = ConfigSpace()
    space.define_split("knob", extent, policy, **options)
    return values(space)


def test_splits_keep_autotvms_numbering():
    sizes = [[-1, 1, 1], [-1, 2, 1], [-1, 4, 1], [-1, 1, 2], [-1, 2, 2], [-1, 1, 4]]
    assert splits(4, num_outputs=3) == sizes


@settings(max_examples=60, deadline=None)
@given(
    extent=st.integers(1, 30),
    policy=st.sampled_from(["factors", "power2", "verbose", "any"]),
    outputs=st.integers(1, 4),
    most=st.none() | st.integers(1, 12),
    no_tail=st.none() | st.booleans(),
    is_filtered=st.booleans(),
)
def test_a_policy_gives_its_splits_in_order(extent, policy, outputs, most, no_tail, is_filtered):
    def is_offered(factor):
        divides, is_power = extent % factor == 0, factor.bit_count() == 1
        offers = {"factors": divides, "power2": is_power, "verbose": divides or is_power}
        return offers.get(policy, True) and factor <= (most or extent)

    def keeps(entity):
        return not is_filtered or entity.size[-1] != 2

    has_tails = policy != "factors" if no_tail is None else not no_tail
    factors = filter(is_offered, range(1, extent + 1))
    expected = [
        [-1, *size[::-1]]
        for size in itertools.product(factors, repeat=outputs - 1)
        if extent % math.prod(size) == 0 or (has_tails and math.prod(size) < extent)
    ]
    options = {"num_outputs": outputs, "max_factor": most, "no_tail": no_tail}
    found = splits(extent, policy, filter=keeps if is_filtered else None, **options)
    assert found == [each for each in expected if keeps(SplitEntity(each))]


def test_a_prime_extent_gets_a_full_space():
    assert splits(1009) == [[-1, 1], [-1, 1009]]
    assert splits(1009, "any") == [[-1, factor] for factor in range(1, 1010)]
    k = te.reduce_axis((0, te.var("n")))
    assert splits(k, "power2", max_factor=4) == [[-1, 1], [-1, 2], [-1, 4]]


def test_a_bound_on_the_factors_need_not_be_whole():
    assert splits(12, max_factor=12**0.5) == splits(12, max_factor=3)
    assert splits(12, max_factor=math.inf) == splits(12)


@pytest.mark.parametrize("policy", ["factors", "power2", "verbose", "any"])
@pytest.mark.parametrize("extent", [0, 1])
def test_a_bound_taken_from_a_small_extent_leaves_a_factor_of_one(extent, policy):
    for bound in (extent, extent // 2, extent / 2):
        assert splits(extent, policy, max_factor=bound) == [[-1, 1]]


@pytest.mark.parametrize("bound", [-1, math.nan, "4"])
def test_a_bound_that_is_no_size_is_refused(bound):
    with pytest.raises(TuningError, match=r"max_factor of .* must be a number"):
        splits(12, max_factor=bound)


def test_a_symbolic_bound_is_refused():
    with pytest.raises(TypeError, match="n has no value until the kernel runs"):
        splits(12, max_factor=te.var("n"))


def test_the_first_knob_changes_fastest():
    space = ConfigSpace()
    space.define_knob("a", [10, 20])
    space.define_split("b", space.axis(9), "candidate", candidate=[[-1, 3], [1, 9], [-1, 2]])
    points = [(space.get(i)["a"].val, space.get(i)["b"].size[1]) for i in range(len(space))]
    assert points == [(10, 3), (20, 3), (10, 9), (20, 9), (10, 2), (20, 2)]
    assert str(space.get(3)) == "[('a', 20), ('b', [1, 9])],None,3"
    with pytest.raises(IndexError, match="numbered from 0 to 5"):
        space.get(6)


@pytest.mark.slow
def test_a_vast_space_is_never_listed():
    tracemalloc.start()
    space = ConfigSpace()
    space.define_split("tile", 100_003, "any", num_outputs=4)
    space.define_reorder("order", range(16), "all")
    space.define_annotate("marks", range(40), "try_unroll_vec")
    order, rng = shuffled(0, space.range_length, random.Random(0)), random.Random(1)
    for index in itertools.islice(order, 5):
        config = space.get(index)
        assert math.prod(config["tile"].size[1:]) <= 100_003
        assert sorted(config["order"].perm) == list(range(16))
        assert space.index_of(config) == index != space.mutated(index, rng)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert space.range_length > 10**30 and peak < 4 << 20
    assert sorted(shuffled(3, 50, rng)) == list(range(3, 50))


def test_orders_and_annotations():
    def defined(method, policy, count=4, **options):
        space, axes = ConfigSpace(), [ConfigSpace.axis(8) for _ in range(count)]
        picked = {
            key: [[axes[at] for at in x] for x in v] for key, v in options.pop("of", {}).items()
        }
        getattr(space, f"define_{method}")("knob", axes, policy, **options, **picked)
        return [tuple(each) for each in values(space)]

    every = list(itertools.permutations(range(4)))
    assert defined("reorder", "all") == every
    assert defined("reorder", "identity") == every[:1]
    assert defined("reorder", "interval_all", lower=1, upper=3) == [(0, 1, 2, 3), (0, 2, 1, 3)]
    assert defined("reorder", "candidate", of={"candidate": every[5:7]}) == every[5:7]
    merges = defined("reorder", "interleave", of={"spatial": [[0, 1]], "reduce": [[2, 3]]})
    assert merges == [(0, 1, 2, 3), (0, 2, 1, 3), (0, 2, 3, 1)]
    marks = itertools.product(["none", "unroll", "vec"], repeat=4)
    assert defined("annotate", "try_unroll_vec") == [x for x in marks if x.count("vec") < 2]
    assert defined("annotate", "bind_gpu", 3) == [("fuse", "blockIdx.x", "threadIdx.x")]
    assert defined("annotate", "locate_cache", 3, num_anchor=2) == [(0, 1), (0, 2), (1, 2)]


def test_what_the_knobs_apply_computes_the_same(rng):
    def doubled():
        cfg, x = tune.get_config(), te.placeholder((7, 11), name="x")
        y = te.compute(x.shape, lambda i, j: x[i, j] * 2, name="y")
        s, (i, j) = te.create_schedule(y.op), y.op.axis
        cfg.define_split("j", j, "any", num_outputs=3)
        loops = [i, *cfg["j"].apply(s, y, j)]
        cfg.define_reorder("order", loops, "all")
        inner = cfg["order"].apply(s, y, loops)[2:]
        cfg.define_annotate("marks", inner, "try_unroll_vec")
        cfg["marks"].apply(s, y, inner)
        assert s[y].leaf_iter_vars[2] is loops[cfg["order"].perm[2]]
        return s, [x, y]

    task, x = tune.create(doubled, ()), rng.random((7, 11), "float32")
    assert task.flop == 77
    for index in rng.integers(len(task.config_space), size=4):
        y = np.zeros_like(x)
        treadle.build(*task.instantiate(task.config_space.get(index)))(x, y)
        np.testing.assert_array_equal(y, x * 2)


def test_a_filter_over_several_knobs_keeps_the_numbering():
    space = ConfigSpace()
    space.define_knob("a", range(4))
    space.define_knob("b", range(4))
    space.multi_filter(lambda knobs: knobs["a"].val > knobs["b"].val)
    kept = [a + 4 * b for b in range(4) for a in range(4) if a > b]
    assert (len(space), space.range_length) == (6, 16)
    assert sorted(space.sample_ints(9)) == kept
    assert space.get_next_index(3) == 6 and space.get_next_index(1, -1) is None
    assert space.get_rand_index(to_exclude=kept[1:]) == 1 and space.random_walk(1) in kept[1:]


def test_a_fallback_takes_the_greatest_divisors():
    for extent, size in [(128, [4, 8, 4]), (49, [7, 7, 1])]:
        cfg = FallbackConfigEntity()
        cfg.define_split("tile", extent, num_outputs=3)
        cfg.fallback_split("tile", [-1, 8, 4])
        cfg.define_split("tile", extent, num_outputs=3)
        assert cfg.is_fallback and cfg["tile"].size == size


@pytest.mark.parametrize(
    ("use", "words"),
    [
        (lambda cfg: cfg.define_split("t", 8, "prime"), "unknown policy 'prime'"),
        (lambda cfg: cfg.define_split("t", te.var("n")), "not a known constant"),
        (lambda cfg: cfg.define_split("t", "eight"), "a loop or its extent"),
        (lambda cfg: cfg.define_split("t", 8, num_outputs=0), "num_outputs of t"),
        (lambda cfg: cfg.define_split("t", 8, filter=lambda x: False), "t has no candidates"),
        (lambda cfg: cfg.define_split("t", 10**7, "any", filter=bool), "10,000,000 splits"),
        (lambda cfg: cfg.define_split("t", 8, "candidate", candidate=[[1, 8], [8]]), "2 sizes"),
        (lambda cfg: cfg.define_reorder("r", [1, 2], "interval_all"), "needs lower="),
        (lambda cfg: cfg.define_knob("k", []), "k has no candidates"),
        (lambda cfg: cfg.define_knob("k", 4), "must be a list"),
        (lambda cfg: cfg.define_knob("tile", [1]) or cfg["tiles"], "did you mean 'tile'"),
    ],
)
def test_a_bad_knob_is_named(use, words):
    with pytest.raises(TuningError, match=words) as caught:
        use(ConfigSpace())
    assert str(caught.value).startswith("test_spaces.py:")
