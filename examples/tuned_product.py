"""A matrix product of any size, whose tiles a search chooses.

Run this file for a short search, or the command for a longer one:

    treadle tune examples/tuned_product.py:matmul 1009 1009 1009 --trials 200 --plot matmul.png
"""

import tempfile
from pathlib import Path

import numpy as np

import treadle
from treadle import te, tune


@tune.template("matmul")
def matmul(rows, depth, columns):
    cfg = tune.get_config()
    # A tile's accumulators should fit in registers. A task takes some bands of a and panels of b.
    cfg.define_split("height", rows, "any", max_factor=8)
    cfg.define_split("width", columns, "any", max_factor=32)
    cfg.define_split("bands", rows, "power2")
    cfg.define_split("panels", columns, "any", max_factor=24)
    cfg.define_knob("packs_in_task", [False, True])
    cfg.define_knob("packs_by_row", [False, True])
    height, width = cfg["height"].size[-1], cfg["width"].size[-1]
    down, across = -(-rows // height), -(-columns // width)

    a = te.placeholder((rows, depth), name="a")
    b = te.placeholder((depth, columns), name="b")
    k = te.reduce_axis((0, depth), "k")

    def padded(panel, k, lane):
        return te.if_then_else(panel * width + lane < columns, b[k, panel * width + lane], 0.0)

    def element(band, panel, row, lane):
        # A band past the last row repeats it, so that every tile is full.
        return te.sum(a[te.min(band * height + row, rows - 1), k] * packed[panel, k, lane], axis=k)

    packed = te.compute((across, depth, width), padded, name="packed")
    tile = te.compute((down, across, height, width), element, name="tile")
    c = te.compute(
        (rows, columns), lambda i, j: tile[i // height, j // width, i % height, j % width], name="c"
    )
    cfg.add_flop(2 * rows * depth * columns)

    s = te.create_schedule(c.op)
    band, row = cfg["height"].apply(s, c, c.op.axis[0])
    panel, lane = cfg["width"].apply(s, c, c.op.axis[1])
    part, band = cfg["bands"].apply(s, c, band)
    group, panel = cfg["panels"].apply(s, c, panel)
    s[c].reorder(group, part, band, panel, row, lane)
    cfg.define_reorder("order", [band, panel], "all")
    _, inner = cfg["order"].apply(s, c, [band, panel])
    task = s[c].fuse(group, part)
    s[c].parallel(task)
    s[c].vectorize(lane)

    s[tile].compute_at(s[c], inner)
    *_, row, lane = tile.op.axis
    s[tile].reorder(k, row, lane)
    cfg.define_reorder("tile_order", [k, row], "all")
    cfg.define_annotate("unrolling", [row], "try_unroll")
    cfg["tile_order"].apply(s, tile, [k, row])
    cfg["unrolling"].apply(s, tile, [row])
    s[tile].vectorize(lane)

    panel, k, lane = packed.op.axis
    loops = [k, panel] if cfg["packs_by_row"].val else [panel, k]
    s[packed].reorder(*loops)
    s[packed].vectorize(lane)
    if cfg["packs_in_task"].val:
        s[packed].compute_at(s[c], task)
    else:
        s[packed].parallel(loops[0])
    return s, [a, b, c]


if __name__ == "__main__":
    sizes = 67, 31, 53
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "matmul.log")
        tuner = tune.RandomTuner(tune.create("matmul", sizes, "llvm"))
        tuner.tune(4, callbacks=[tune.callback.progress_bar()], log=log)
        with tune.apply_history_best(log):
            kernel = treadle.build(*matmul(*sizes))

    rng = np.random.default_rng(0)
    a, b = rng.random(sizes[:2], "float32"), rng.random(sizes[1:], "float32")
    c = np.empty((sizes[0], sizes[2]), "float32")
    kernel(a, b, c)
    np.testing.assert_allclose(c, a @ b, rtol=1e-5)
    print(f"the results of {tuner.best_config} match NumPy's")
