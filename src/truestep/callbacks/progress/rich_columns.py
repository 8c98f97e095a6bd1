"""The parts of `RichProgressBar` that need rich itself."""

from __future__ import annotations

import math
from datetime import timedelta
from time import monotonic
from typing import TYPE_CHECKING, Any

from rich.progress import BarColumn, Progress, ProgressColumn, Task, TaskID
from rich.style import StyleType
from rich.text import Text

from truestep.callbacks.progress.paced import DRAW_INTERVAL

if TYPE_CHECKING:
    from truestep import Trainer

CustomBarColumn = BarColumn


class CustomProgress(Progress):
    """Rich redraws whenever a task is added or reset, which a run of quick epochs cannot afford."""

    _refreshed_at = -math.inf

    def refresh(self, always: bool = False) -> None:
        if always or monotonic() - self._refreshed_at >= DRAW_INTERVAL:
            super().refresh()
            self._refreshed_at = monotonic()

    def plain_line(self, task: Task) -> str:
        """The task's text columns, for a log."""
        cells = (Text.from_markup(c.format(task=task)) if isinstance(c, str) else c.render(task) for c in self.columns)
        return " ".join(" ".join(cell.plain for cell in cells if isinstance(cell, Text)).split())


def _rate(task: Task) -> float:
    """Batches a second, leaving out those that came before a resume."""
    return (task.completed - task.fields.get("initial", 0)) / task.elapsed if task.elapsed else 0.0


class _StyledColumn(ProgressColumn):
    def __init__(self, style: StyleType) -> None:
        super().__init__()
        self.style = style


class BatchesProcessedColumn(_StyledColumn):
    """Batches done, of how many."""

    def render(self, task: Task) -> Text:
        return Text(f"{int(task.completed)}/{'?' if task.total is None else int(task.total)}", self.style)


class CustomTimeColumn(_StyledColumn):
    """Time gone and time left."""

    def render(self, task: Task) -> Text:
        rate = _rate(task)
        left = timedelta(seconds=int(max(task.remaining, 0) / rate)) if rate and task.remaining is not None else "?"
        return Text(f"{timedelta(seconds=int(task.elapsed or 0))}<{left}", self.style)


class ProcessingSpeedColumn(_StyledColumn):
    """Batches a second."""

    def render(self, task: Task) -> Text:
        rate = _rate(task)
        return Text(f"{rate:.2f}it/s" if rate else "?it/s", self.style)


class MetricsTextColumn(_StyledColumn):
    """The values from `get_metrics`, on the row of the task `task_id`."""

    def __init__(self, trainer: Trainer, style: StyleType, text_delimiter: str, metrics_format: str) -> None:
        super().__init__(style)
        self.trainer = trainer
        self.task_id: TaskID | None = None
        self._delimiter, self._format = text_delimiter, metrics_format
        self._text = ""

    def update(self, metrics: dict[str, Any]) -> None:
        shown = {
            name: value if isinstance(value, int | str) else self._number(value) for name, value in metrics.items()
        }
        self._text = self._delimiter.join(f"{name}: {value}" for name, value in shown.items())

    def _number(self, value: Any) -> str:
        try:
            return format(value, self._format)
        except TypeError:  # `get_metrics` may add anything
            return str(value)

    def render(self, task: Task) -> Text:
        return Text(self._text if task.id == self.task_id else "", self.style)
