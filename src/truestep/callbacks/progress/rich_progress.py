"""A progress bar drawn with rich."""

from __future__ import annotations

from dataclasses import dataclass, replace
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from truestep.callbacks.progress.paced import PacedProgressBar
from truestep.engine.report import encodable
from truestep.utilities.exceptions import InvalidArgument

if TYPE_CHECKING:
    from rich.progress import Task, TaskID
    from rich.style import StyleType

    from truestep import Trainer
    from truestep.callbacks.progress.rich_columns import CustomProgress, MetricsTextColumn


def require_rich(user: object) -> None:
    if find_spec("rich") is None:
        raise ModuleNotFoundError(f"`{type(user).__name__}` needs rich: pip install rich", name="rich")


def __getattr__(name: str) -> Any:
    # Programs import the columns from here, and this module must load without rich.
    if name.endswith("Column") or name == "CustomProgress":
        return getattr(import_module("truestep.callbacks.progress.rich_columns"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


@dataclass
class RichProgressBarTheme:
    """A rich style for each part of the bar, and how the metrics are written."""

    description: StyleType = ""
    progress_bar: StyleType = "#6206E0"
    progress_bar_finished: StyleType = "#6206E0"
    progress_bar_pulse: StyleType = "#6206E0"
    batch_progress: StyleType = ""
    time: StyleType = "dim"
    processing_speed: StyleType = "dim underline"
    metrics: StyleType = "italic"
    metrics_text_delimiter: str = " "
    metrics_format: str = ".3f"


def _task_of(stage: str) -> Any:
    return property(lambda self: self._task(stage))


def _id_of(stage: str) -> Any:
    return property(lambda self: self._tasks[stage].id if stage in self._tasks else None)


class RichProgressBar(PacedProgressBar):
    """A bar in colour, which needs the package rich. In a log it is a line now and then.

    Args:
        refresh_rate: Draw at most this many times a second, and never more than ten. 0 turns the bar off.
        leave: Keep each finished epoch's bar on the terminal.
        theme: Styles and number format.
        console_kwargs: Arguments for rich's global console.
    """

    train_progress_bar, train_progress_bar_id = _task_of("train"), _id_of("train")
    val_sanity_check_bar, val_sanity_progress_bar_id = _task_of("sanity"), _id_of("sanity")
    val_progress_bar, val_progress_bar_id = _task_of("val"), _id_of("val")
    test_progress_bar, test_progress_bar_id = _task_of("test"), _id_of("test")
    predict_progress_bar, predict_progress_bar_id = _task_of("predict"), _id_of("predict")

    def __init__(
        self,
        refresh_rate: int = 100,
        leave: bool = False,
        theme: RichProgressBarTheme = RichProgressBarTheme(),  # noqa: B008
        console_kwargs: dict[str, Any] | None = None,
    ) -> None:
        require_rich(self)
        super().__init__(refresh_rate, leave)
        try:
            format(1.0, theme.metrics_format)
        except ValueError:
            raise InvalidArgument(f"`metrics_format` must be like '.3f', got {theme.metrics_format!r}.") from None
        self.theme = replace(theme)  # the default is shared
        self._console_kwargs = console_kwargs or {}
        self.progress: CustomProgress | None = None
        self._metric_component: MetricsTextColumn | None = None
        self._running = False
        self._tasks: dict[str, Task] = {}
        self._drawn: dict[TaskID, float] = {}
        self._last_line: object = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "progress": None, "_metric_component": None, "_running": False, "_tasks": {}}

    def configure_columns(self, trainer: Trainer) -> list[Any]:
        """The bar's columns. The metrics are added after them."""
        from rich.progress import TextColumn

        from truestep.callbacks.progress import rich_columns as columns

        theme = self.theme
        return [
            TextColumn("{task.description}", style=theme.description, markup=False),
            columns.CustomBarColumn(
                complete_style=theme.progress_bar,
                finished_style=theme.progress_bar_finished,
                pulse_style=theme.progress_bar_pulse,
            ),
            columns.BatchesProcessedColumn(theme.batch_progress),
            columns.CustomTimeColumn(theme.time),
            columns.ProcessingSpeedColumn(theme.processing_speed),
        ]

    def refresh(self, hard: bool = False) -> None:
        """Draw, unless that was done a moment ago and `hard` is false."""
        if self.progress is not None and self.is_enabled:
            if self._live and self._running:
                self.progress.start()
            self.progress.refresh(always=hard)

    def _display(self) -> CustomProgress:
        if self.progress is None or not self._running:
            import rich

            from truestep.callbacks.progress.rich_columns import CustomProgress, MetricsTextColumn

            if self._console_kwargs:
                rich.reconfigure(**self._console_kwargs)
            console, theme = rich.get_console(), self.theme
            self._metric_component = MetricsTextColumn(
                self.trainer, theme.metrics, theme.metrics_text_delimiter, theme.metrics_format
            )
            columns = [*self.configure_columns(self.trainer), self._metric_component]
            self.progress = CustomProgress(*columns, console=console, auto_refresh=False, transient=True)
            self._running, self._tasks = True, {}
            self._set_pace(console.is_interactive or console.is_jupyter, 1 / (self.refresh_rate or 1))
        return self.progress

    def _task(self, stage: str) -> Task:
        if stage not in self._tasks:
            progress = self._display()
            progress.add_task("", total=None, visible=False)
            self._tasks[stage] = progress.tasks[-1]
        return self._tasks[stage]

    def _open(self, stage: str) -> None:
        self._display()
        self._task(stage)

    def _is_blank(self, stage: str) -> bool:
        return not self._tasks[stage].visible

    def _label(self, stage: str, description: str, total: int | None) -> None:
        task, epochs = self._tasks[stage], self.trainer.max_epochs
        if stage == "train" and epochs is not None and epochs > 0:
            description += f"/{epochs - 1}"
        task.description, task.total, task.visible = description, total, self.is_enabled

    def _time_from(self, stage: str, done: int) -> None:
        task = self._tasks[stage]
        self._display().reset(task.id, completed=done, initial=done)
        self._drawn[task.id] = done

    def _move(self, stage: str, done: int) -> None:
        self._tasks[stage].completed = done

    def _draw(self, stage: str, metrics: dict[str, Any] | None) -> None:
        progress, task, column = self._display(), self._tasks[stage], self._metric_component
        assert column is not None
        if metrics is not None:
            column.task_id = task.id
            column.update(metrics)
        # Rich's own columns estimate the speed from the advances that `update` sees.
        done, task.completed = task.completed, self._drawn[task.id]
        self._drawn[task.id] = done
        progress.update(task.id, completed=done)
        if self._live:
            self.refresh(hard=True)
        elif (state := (task.description, done, column.render(task).plain)) != self._last_line:
            self._last_line = state
            stream = progress.console.file
            print(encodable(progress.plain_line(task), stream), file=stream, flush=True)

    def _close(self, stage: str) -> None:
        task = self._tasks.get(stage)
        if task is None or not task.visible:
            return
        progress = self._display()
        kept = self.is_enabled and (stage == "train" or self.trainer.state.fn != "fit")
        if kept and not self._live and task.completed:
            self._draw(stage, None)
        row = progress.make_tasks_table([task]) if kept and self._live else None
        task.visible = False
        if row is not None:  # it leaves the live display, to stay above it
            self.refresh(hard=True)
            progress.console.print(row)

    def _erase(self) -> None:
        if self.progress is not None and self.progress.live.is_started:
            # Rich starts again by erasing as many lines as it last drew, so its last frame must be empty.
            shown = [task for task in self.progress.tasks if task.visible]
            for task in shown:
                task.visible = False
            self.progress.stop()
            for task in shown:
                task.visible = True

    def _finish_all(self) -> None:
        super()._finish_all()
        self._erase()
        self._running = False
