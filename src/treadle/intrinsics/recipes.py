"""Remember the call that made a ready intrinsic, so that `Schedule.script` can print it."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import ParamSpec

from treadle.target import Target
from treadle.tensor.intrinsic import TensorIntrin

Arguments = ParamSpec("Arguments")


def with_recipe(make: Callable[Arguments, TensorIntrin]) -> Callable[Arguments, TensorIntrin]:
    signature = inspect.signature(make)

    @functools.wraps(make)
    def made(*args: Arguments.args, **kwargs: Arguments.kwargs) -> TensorIntrin:
        intrinsic, given = make(*args, **kwargs), dict(signature.bind(*args, **kwargs).arguments)
        # The script may run outside the `with Target(...)` that this call is in.
        if "target" in signature.parameters and (target := given.get("target") or Target.current()):
            given["target"] = str(target)
        return replace(intrinsic, recipe=(make.__name__, given))

    return made
