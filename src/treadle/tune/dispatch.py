"""Dispatch contexts, which choose the configuration of a template that is called directly."""

from __future__ import annotations

from typing import Any, ClassVar, Self

from treadle.errors import warn
from treadle.forking import safe_lock
from treadle.target import Target
from treadle.tune.config import Config
from treadle.tune.plain import Workload, kind_of, plain_value
from treadle.tune.space import FallbackConfigEntity

Key = tuple[str, Workload]


def key_of(target: object, workload: Any) -> Key:
    return kind_of(target or Target.current() or "llvm"), plain_value(workload)


class DispatchContext:
    """Entering one makes it current for all threads. A miss is passed to the enclosing one."""

    current: ClassVar[DispatchContext]
    _changes: ClassVar[int] = 0
    _changing = safe_lock()
    _old_ctx: DispatchContext | None = None

    def _query_inside(self, target: Any, workload: Any) -> Config | None:
        raise NotImplementedError

    def _chain(self) -> list[DispatchContext]:
        chain: list[DispatchContext] = [self]
        while chain[-1]._old_ctx is not None:
            chain.append(chain[-1]._old_ctx)
        return chain

    def find(self, target: Any, workload: Any) -> Config | None:
        """The tuned configuration for a target and a workload, if there is one."""
        answers = (each._query_inside(target, workload) for each in self._chain())
        return next((each for each in answers if each is not None), None)

    def query(self, target: Any, workload: Any) -> Config:
        """Like `find`, but on a miss it warns and returns a fallback configuration."""
        found = self.find(target, workload)
        if found is not None:
            return found
        fallbacks = [each for each in self._chain() if isinstance(each, FallbackContext)]
        return (fallbacks[0] if fallbacks else ROOT).fall_back(target, workload)

    def update(self, target: Any, workload: Any, cfg: Config) -> None:
        """Answer with `cfg` from now on."""
        raise NotImplementedError

    @staticmethod
    def _bump_token() -> None:
        with DispatchContext._changing:
            DispatchContext._changes += 1

    def __enter__(self) -> Self:
        with self._changing:
            outer = DispatchContext.current
            DispatchContext.current = _Reentered(self) if self in outer._chain() else self
            DispatchContext.current._old_ctx = outer
        self._bump_token()
        return self

    def __exit__(self, *_: object) -> None:
        # Threads may leave their contexts in any order.
        with self._changing:
            chain = DispatchContext.current._chain()
            at = [each.context if isinstance(each, _Reentered) else each for each in chain].index(
                self
            )
            if at:
                chain[at - 1]._old_ctx = chain[at + 1]
            else:
                DispatchContext.current = chain[1]
            chain[at]._old_ctx = None
        self._bump_token()


class _Reentered(DispatchContext):
    """A proxy for a context that is entered while it is already active."""

    def __init__(self, context: DispatchContext) -> None:
        self.context = context

    def _query_inside(self, target: Any, workload: Any) -> Config | None:
        return self.context._query_inside(target, workload)

    def update(self, target: Any, workload: Any, cfg: Config) -> None:
        self.context.update(target, workload, cfg)


class ApplyConfig(DispatchContext):
    """Answers every query with one configuration."""

    def __init__(self, config: Config) -> None:
        self._config, self.workload = config, None

    def _query_inside(self, target: Any, workload: Any) -> Config | None:
        self.workload = workload
        return self._config

    def update(self, target: Any, workload: Any, cfg: Config) -> None:
        self._config = cfg
        self._bump_token()


class FallbackContext(DispatchContext):
    """The outermost context. Unless it is `silent`, it warns once for each untuned workload."""

    def __init__(self) -> None:
        self.silent = False
        self.memory: dict[Key, Config] = {}
        self._warned: set[Key] = set()

    def _query_inside(self, target: Any, workload: Any) -> Config | None:
        return self.memory.get(key_of(target, workload)) if self.memory else None

    def fall_back(self, target: Any, workload: Any) -> Config:
        key = key_of(target, workload)
        if workload is not None and not self.silent and key not in self._warned:
            self._warned.add(key)
            warn(
                f"there is no tuned configuration of {key[1]} for {key[0]}, so its knobs take "
                "their first values",
                hint="tune it, and call it inside `with apply_history_best(log):`",
            )
        return FallbackConfigEntity()

    def update(self, target: Any, workload: Any, cfg: Config) -> None:
        self.memory[key_of(target, workload)] = cfg
        self._bump_token()

    def clear_cache(self, target: Any, workload: Any) -> None:
        self.memory.pop(key_of(target, workload), None)
        self._bump_token()


ROOT = DispatchContext.current = FallbackContext()


def best_config(target: str | Target | None, workload: Workload) -> Config | None:
    """The current context's configuration for a workload, or None. It never warns."""
    return DispatchContext.current.find(target, workload)


def dispatch_token() -> int:
    """A number that changes whenever `best_config` may give other answers."""
    return DispatchContext._changes


def clear_fallback_cache(target: Any, workload: Any) -> None:
    for context in DispatchContext.current._chain():
        if isinstance(context, FallbackContext):
            context.clear_cache(target, workload)
