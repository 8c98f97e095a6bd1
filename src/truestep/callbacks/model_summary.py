"""Showing the model's layers when fitting starts."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from truestep.core.callback import Callback
from truestep.utilities.model_summary.model_summary import (
    Columns,
    checked_depth,
    format_table,
    format_totals,
    summarize,
)
from truestep.utilities.rank_zero import log

if TYPE_CHECKING:
    from truestep import LightningModule, Trainer


class ModelSummary(Callback):
    """Log a table of the model's layers, down to `max_depth` levels: -1 for all, 0 for no table.

    Further keywords are passed to `summarize`, for subclasses.
    """

    def __init__(self, max_depth: int = 1, **summarize_kwargs: Any) -> None:
        self._max_depth = checked_depth(max_depth)
        self._summarize_kwargs = summarize_kwargs

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._max_depth:
            return
        # Every rank runs the example: it may create lazy weights, draw random numbers or talk to the others.
        summary = summarize(pl_module, self._max_depth)
        if trainer.is_global_zero:
            self.summarize(
                summary._get_summary_data(),
                summary.total_parameters,
                summary.trainable_parameters,
                summary.model_size,
                summary.total_training_modes,
                total_flops=summary.total_flops,
                **self._summarize_kwargs,
            )

    @staticmethod
    def summarize(
        summary_data: Columns,
        total_parameters: int,
        trainable_parameters: int,
        model_size: float,
        total_training_modes: dict[str, int],
        total_flops: int,
        **summarize_kwargs: Any,
    ) -> None:
        """Show the table, given as (title, cells) columns. Override this to show it another way."""
        totals = format_totals(total_parameters, trainable_parameters, model_size, total_training_modes, total_flops)
        log.info("\n" + format_table(summary_data, totals))
