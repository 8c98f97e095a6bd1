"""What `fit` would do, told before it does it."""

from truestep.preview.failures import refuse_certain_failures
from truestep.preview.forecast import Forecast
from truestep.preview.planning import plan_fit

__all__ = ["Forecast", "plan_fit", "refuse_certain_failures"]
