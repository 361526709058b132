"""One case of `te.gradient`. Its script runs alone from `tests/`."""

import random

from .cases import Outcome, recording
from .gradient_formulas import Formula

PRELUDE = """\
from fuzz.random_programs.gradient_checks import Inputs, check, largest, mixing, paired, product
from treadle import te
"""


def run_gradient_case(seed, log=None):
    with recording(seed, log, ["--gradient"]) as script:
        formula = Formula(rng := random.Random(seed))
        sizes = [(rng.choice([1, 2, 4, 5, 7, 18]), rng.choice([1, 3, 4, 6]))]
        script.run(PRELUDE)
        if rng.random() < 0.4:
            sizes += [(rng.randrange(3), rng.randrange(3)), (5, 3)]
            script.run('n, m = te.size_var("n"), te.size_var("m")')
        else:
            script.run(f"n, m = {sizes[0]}")
        script.run("given = Inputs(n, m)")
        script.run("\n".join(formula.lines))
        options = f"order={1 + (rng.random() < 0.2)}, is_scheduled={rng.random() < 0.4}"
        script.run(f"check({formula.output}, given, {sizes}, {options})")
        return Outcome(None, script.text)
