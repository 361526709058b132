"""An XGBoost cost model. It predicts a configuration's speed, as a fraction of the best so far."""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from treadle.analysis.features import WIDTH
from treadle.errors import TuningError
from treadle.tune import staleness
from treadle.tune.config import ConfigEntity
from treadle.tune.extras import imported
from treadle.tune.measure import measuring
from treadle.tune.plain import kind_of
from treadle.tune.settings import measure_option
from treadle.tune.task import Task
from treadle.tune.trials import Candidate, Record

Rows = np.ndarray[Any, Any]

_OBJECTIVES = {"reg": "reg:squarederror", "rank": "rank:pairwise", "rank-binary": "rank:pairwise"}
_FEATURE_TYPES = "itervar", "curve", "knob"
_ROUNDS, _MOST_SEED_RECORDS = 60, 2000


def _one_of(given: str, known: Iterable[str], name: str) -> str:
    if given not in known:
        raise TuningError(f"unknown {name} {given!r}", hint=f"use {', '.join(known)}")
    return given


class XGBoostCostModel:
    """It sees the knobs' values and, unless `feature_type` is "knob", the lowered loop nest."""

    def __init__(
        self,
        task: Task,
        feature_type: str = "itervar",
        loss_type: str = "reg",
        num_threads: int | None = None,
        log_interval: int = 25,
        *,
        seed: int = 0,
    ) -> None:
        self._xgboost = imported("xgboost", "a model-guided search")
        self.task, self.space = task, task.config_space
        self.feature_type = _one_of(feature_type, _FEATURE_TYPES, "feature_type")
        self.loss_type = _one_of(loss_type, _OBJECTIVES, "loss_type")
        # For so few rows, more threads only get in each other's way.
        self._threads, self._seed = num_threads or 1, seed
        self._widths = [len(x.first().as_numbers()) + 1 for x in self.space.space_map.values()]
        self.knob_width = sum(self._widths)
        self._rows: dict[int, Rows | None] = {}
        self.bst: Any = None
        # Ranks have no unit, so they are scaled to a range of one.
        self._scale = 1.0
        self.base_model: XGBoostCostModel | None = None
        # Lowers candidates on a search's workers. Without it, workers are started each time.
        self.featurize: Callable[[Sequence[Candidate]], list[Any]] | None = None

    def _lowered(self, candidates: Sequence[Candidate]) -> list[Any]:
        if self.feature_type == "knob" or not candidates:
            return [np.zeros(0, np.float32)] * len(candidates)
        if self.featurize is not None:
            return self.featurize(candidates)
        with measuring(self.task, measure_option(), runs=False) as measurer:
            return measurer.features(None, candidates)

    def _row(self, config: ConfigEntity, nest: Rows | None) -> Rows | None:
        if nest is None:
            return None
        numbers: list[float] = []
        for name, width in zip(self.space.space_map, self._widths, strict=True):
            own = config[name].as_numbers() if name in config else []
            numbers += [abs(math.prod(own)), *own, *[0] * width][:width]
        knobs = np.clip(np.nan_to_num(numbers), -1e30, 1e30)
        return np.concatenate([knobs, nest], dtype=np.float32)

    def rows(self, indices: Sequence[int]) -> list[Rows | None]:
        """The features of each, or None if the template or the compiler refuses it."""
        new = [self.space.get(each) for each in dict.fromkeys(indices) if each not in self._rows]
        nests = self._lowered([(None, each) for each in new])
        self._rows |= {x.index: self._row(x, nest) for x, nest in zip(new, nests, strict=True)}
        return [self._rows[each] for each in indices]

    def _matrix(self, rows: Sequence[Rows | None]) -> Rows:
        blank = np.zeros(self.knob_width + WIDTH * (self.feature_type != "knob"), np.float32)
        matrix = np.array([blank if each is None else each for each in rows])
        if self.base_model is None:
            return matrix
        return np.column_stack([matrix, self.base_model._scores(rows)])

    def _train(self, rows: Sequence[Rows | None], speeds: Any, groups: Sequence[int]) -> None:
        """Speeds are fractions of their group's best, and are ranked only within the group."""
        matrix, is_ranked = self._matrix(rows), self.loss_type != "reg"
        settings = {
            "objective": _OBJECTIVES[self.loss_type],
            "max_depth": 5,
            "eta": 0.15,
            "min_child_weight": 0.05,
            "lambda": 0.3,
            "subsample": 0.85,
            "colsample_bytree": 0.6,
            "tree_method": "exact",
            "nthread": self._threads,
            "seed": self._seed + len(rows),
            "verbosity": 0,
        }
        # Telling the fast apart matters more than telling the slow apart.
        more = {"qid": groups} if is_ranked else {"weight": 0.1 + np.asarray(speeds)}
        data = self._xgboost.DMatrix(matrix, speeds, nthread=self._threads, **more)
        self.bst = self._xgboost.train(settings, data, _ROUNDS)
        if is_ranked:
            self._scale = float(np.ptp(self.bst.inplace_predict(matrix))) or 1.0

    def _scores(self, rows: Sequence[Rows | None]) -> Rows:
        if self.bst is None or not rows:
            return (
                self.base_model._scores(rows) if self.base_model and rows else np.zeros(len(rows))
            )
        return np.asarray(self.bst.inplace_predict(self._matrix(rows)) / self._scale)

    def fit(self, xs: Sequence[int], ys: Sequence[float], plan_size: int = 0) -> None:
        """Learn from indices and their speeds, in any unit. A failure's is zero."""
        speeds = np.asarray(ys, np.float64)
        self._train(self.rows(list(map(int, xs))), speeds / (speeds.max() or 1), [0] * len(xs))

    def predict(self, xs: Sequence[int]) -> Rows:
        """Higher is faster. What is refused gets minus infinity."""
        rows = self.rows(list(map(int, xs)))
        return np.where([each is None for each in rows], -np.inf, self._scores(rows))

    def influences(self) -> list[float]:
        """Each knob's fraction of the feature importance, for a model of the knobs alone."""
        gains = self.bst.get_score(importance_type="total_gain") if self.bst else {}
        columns = (gains.get(f"f{at}", 0.0) for at in range(self.knob_width))
        sums = [sum(itertools.islice(columns, width)) + 1e-12 for width in self._widths]
        return [each / sum(sums) for each in sums]

    def _current(self, records: Sequence[Record]) -> list[Record]:
        """Drop the trials of programs that the template no longer declares: they would mislead."""
        workloads: dict[Any, list[Record]] = defaultdict(list)
        for record in records:
            workloads[record[0].task.workload].append(record)
        found = []
        for workload, own in workloads.items():
            is_ours = workload == self.task.workload
            task = self.task if is_ours else self.task.with_args(workload[1:])
            try:
                space = task.config_space
            except Exception:
                continue  # It no longer takes those arguments.
            found += staleness.current(own, space, functools.partial(map, task.fingerprint))
        return found

    def fit_log(
        self, records: Iterable[Record], plan_size: int = 0, min_seed_records: int = 16
    ) -> bool:
        """Learn from trials of this template, with any arguments, if there are enough."""
        groups: dict[Any, list[Record]] = defaultdict(list)
        ours = self.task.name, kind_of(self.task.target)
        named = [x for x in records if (x[0].task.name, kind_of(x[0].target)) == ours]
        usable = self._current(named[-_MOST_SEED_RECORDS:])
        if len(usable) < max(min_seed_records, 1):
            return False
        for record in usable:
            groups[record[0].task.workload, record[1].machine].append(record)
        trials, speeds, numbers = [], [], []
        for number, group in enumerate(groups.values()):
            own = [speed_of(result.seconds) for _, result in group]
            trials += [trial for trial, _ in group]
            speeds += [each / (max(own) or 1) for each in own]
            numbers += [number] * len(group)
        nests = self._lowered([(each.task.workload[1:], each.config) for each in trials])
        rows = [self._row(x.config, nest) for x, nest in zip(trials, nests, strict=True)]
        self._train(rows, speeds, numbers)
        return True

    def spawn_base_model(self) -> XGBoostCostModel:
        return XGBoostCostModel(self.task, self.feature_type, self.loss_type, self._threads)

    def load_basemodel(self, base_model: XGBoostCostModel) -> None:
        """Take what another model predicts as one more feature, or as the answer until `fit`."""
        self.base_model, self.bst = base_model, None

    def forget_all_but(self, indices: Iterable[int]) -> None:
        self._rows = {each: self._rows[each] for each in indices if each in self._rows}


def speed_of(seconds: float) -> float:
    return 1 / max(seconds, 1e-12)
