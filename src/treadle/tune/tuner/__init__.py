"""The tuners: grid, random, genetic and model-guided search."""

from treadle.tune.tuner.base import Tuner
from treadle.tune.tuner.genetic import GATuner
from treadle.tune.tuner.guided import XGBTuner
from treadle.tune.tuner.model import XGBoostCostModel
from treadle.tune.tuner.simple import GridSearchTuner, RandomTuner

__all__ = ["GATuner", "GridSearchTuner", "RandomTuner", "Tuner", "XGBTuner", "XGBoostCostModel"]
