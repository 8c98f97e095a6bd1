"""The table of layers, drawn with rich."""

from typing import Any

from truestep.callbacks.model_summary import ModelSummary
from truestep.callbacks.progress.rich_progress import require_rich
from truestep.utilities.model_summary.model_summary import Columns, format_totals


class RichModelSummary(ModelSummary):
    """`ModelSummary` in colour, which needs the package rich. The keyword `header_style` styles the titles."""

    def __init__(self, max_depth: int = 1, **summarize_kwargs: Any) -> None:
        require_rich(self)
        super().__init__(max_depth, **summarize_kwargs)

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
        from rich import get_console
        from rich.table import Table
        from rich.text import Text

        table = Table(header_style=summarize_kwargs.get("header_style", "bold magenta"))
        for title, _ in summary_data:
            justify: Any = "left" if title in ("Name", "Type", "Mode") else "right"
            table.add_column(title, justify=justify, style="dim" if title == " " else "", overflow="fold")
        for row in zip(*(cells for _, cells in summary_data), strict=True):
            table.add_row(*(Text(cell.strip()) for cell in row))  # as Text, a name in brackets is not markup
        console = get_console()
        console.print(table)
        totals = format_totals(total_parameters, trainable_parameters, model_size, total_training_modes, total_flops)
        for label, value in totals.items():
            console.print(Text.assemble((label.replace("Flops", "FLOPs"), "bold"), f": {value.strip()}"))
