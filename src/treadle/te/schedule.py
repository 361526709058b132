"""`te.schedule`: the schedule classes, and `AutoInlineInjective`."""

from treadle.schedule.inlining import inline_injective as AutoInlineInjective
from treadle.schedule.schedule import Schedule, create_schedule
from treadle.schedule.stage import Stage

__all__ = ["AutoInlineInjective", "Schedule", "Stage", "create_schedule"]
