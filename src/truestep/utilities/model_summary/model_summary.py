"""Measuring a module's layers, and laying the figures out as a table."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from truestep.utilities.exceptions import InvalidArgument
from truestep.utilities.rank_zero import rank_zero_warn

if TYPE_CHECKING:
    from truestep import LightningModule

UNKNOWN_SIZE = "?"
Shape = str | list[Any]
Columns = list[tuple[str, list[str]]]

_BYTES_PER_WEIGHT = {"64-true": 8, "16-true": 2, "bf16-true": 2}  # mixed precision keeps 32-bit weights


class LayerSummary:
    """One layer's figures. Its sizes are those of its next forward pass, and unknown until then."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.in_size: Shape = UNKNOWN_SIZE
        self.out_size: Shape = UNKNOWN_SIZE
        scripted = isinstance(module, torch.jit.ScriptModule)  # these take no hooks
        self._hook = None if scripted else module.register_forward_hook(self._record, with_kwargs=True)

    def _record(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        inputs = [*args, *kwargs.values()]
        self.in_size = parse_batch_shape(inputs[0] if len(inputs) == 1 else inputs)
        self.out_size = parse_batch_shape(output)
        self.detach_hook()

    def detach_hook(self) -> None:
        """Stop waiting for a forward pass."""
        if self._hook is not None:
            self._hook.remove()

    @property
    def layer_type(self) -> str:
        return type(self._module).__name__

    @property
    def num_parameters(self) -> int:
        return _count(self._module.parameters())

    @property
    def training(self) -> bool:
        return self._module.training


class ModelSummary:
    """The layers of `model`, down to `max_depth` levels (-1 for all). `str()` gives the table.

    Sizes and FLOPs come from one forward pass on the module's `example_input_array`, if it has one.
    """

    def __init__(self, model: LightningModule, max_depth: int = 1) -> None:
        self._model = model
        self._max_depth = checked_depth(max_depth)
        self._flops: dict[str, dict[Any, int]] = {}
        self._layer_summary = self.summarize()
        trainer = model._trainer
        self._bytes_per_weight = _BYTES_PER_WEIGHT.get(trainer.precision, 4) if trainer else 4

    def summarize(self) -> dict[str, LayerSummary]:
        """Measure the layers, by name."""
        layers = {name: LayerSummary(module) for name, module in self.named_modules}
        try:
            if self._model.example_input_array is not None:
                self._forward_example()
        finally:
            for layer in layers.values():
                layer.detach_hook()
        if any(map(nn.parameter.is_lazy, self._model.parameters())):
            rank_zero_warn(
                "The total number of parameters leaves out lazy layers, which have no size until their first forward"
                " pass. Set `self.example_input_array` on the module to count them."
            )
        return layers

    def _forward_example(self) -> None:
        from torch.utils.flop_counter import FlopCounterMode

        model, trainer = self._model, self._model._trainer
        example = model._prepare_batch(model.example_input_array)
        counter = FlopCounterMode(display=False)
        with ExitStack() as stack:
            for module in model.modules():
                stack.callback(setattr, module, "training", module.training)
            model.eval()
            stack.enter_context(torch.no_grad())
            if trainer:
                example = trainer.precision_plugin.convert_input(example)
                stack.enter_context(trainer.precision_plugin.forward_context())
            stack.enter_context(counter)
            if isinstance(example, dict):
                model(**example)
            elif isinstance(example, list | tuple):
                model(*example)
            else:
                model(example)
        self._flops = counter.get_flop_counts()

    @property
    def named_modules(self) -> list[tuple[str, nn.Module]]:
        if self._max_depth == 1:
            return list(self._model.named_children())
        below = list(self._model.named_modules())[1:]
        return [(name, layer) for name, layer in below if self._max_depth == -1 or name.count(".") < self._max_depth]

    @property
    def layer_names(self) -> list[str]:
        return list(self._layer_summary)

    @property
    def layer_types(self) -> list[str]:
        return [layer.layer_type for layer in self._layer_summary.values()]

    @property
    def in_sizes(self) -> list[Shape]:
        return [layer.in_size for layer in self._layer_summary.values()]

    @property
    def out_sizes(self) -> list[Shape]:
        return [layer.out_size for layer in self._layer_summary.values()]

    @property
    def param_nums(self) -> list[int]:
        return [layer.num_parameters for layer in self._layer_summary.values()]

    @property
    def training_modes(self) -> list[bool]:
        return [layer.training for layer in self._layer_summary.values()]

    @property
    def total_training_modes(self) -> dict[str, int]:
        modes = [module.training for module in self._model.modules()][1:]
        return {"train": modes.count(True), "eval": modes.count(False)}

    @property
    def total_parameters(self) -> int:
        return _count(self._model.parameters())

    @property
    def trainable_parameters(self) -> int:
        return _count(weight for weight in self._model.parameters() if weight.requires_grad)

    @property
    def total_layer_params(self) -> int:
        return sum(self.param_nums)

    @property
    def model_size(self) -> float:
        """The parameters' size in megabytes, at the trainer's precision."""
        return self.total_parameters * (self._bytes_per_weight * 1e-6)

    @property
    def total_flops(self) -> int:
        return sum(self._flops.get("Global", {}).values())

    @property
    def flop_counts(self) -> dict[str, dict[Any, int]]:
        """Each layer's FLOPs, by operator."""
        root = type(self._model).__name__
        return {name: self._flops.get(f"{root}.{name}", {}) for name in self._layer_summary}

    def _get_summary_data(self) -> Columns:
        columns = {
            " ": [str(index) for index in range(len(self._layer_summary))],
            "Name": self.layer_names,
            "Type": self.layer_types,
            "Params": [get_human_readable_count(count) for count in self.param_nums],
            "Mode": ["train" if training else "eval" for training in self.training_modes],
            "FLOPs": [get_human_readable_count(sum(counts.values())) for counts in self.flop_counts.values()],
        }
        if self._model.example_input_array is not None:
            columns["In sizes"] = [str(size) for size in self.in_sizes]
            columns["Out sizes"] = [str(size) for size in self.out_sizes]
        if (unlisted := self.total_parameters - self.total_layer_params) > 0:
            row = {" ": " ", "Name": "other params", "Params": get_human_readable_count(unlisted)}
            for title, cells in columns.items():
                cells.append(row.get(title, "n/a"))
        return list(columns.items())

    def __repr__(self) -> str:
        totals = self.total_parameters, self.trainable_parameters, self.model_size, self.total_training_modes
        return format_table(self._get_summary_data(), format_totals(*totals, self.total_flops))


def summarize(lightning_module: LightningModule, max_depth: int = 1) -> ModelSummary:
    """The summary of a module, down to `max_depth` levels (-1 for all)."""
    return ModelSummary(lightning_module, max_depth)


def checked_depth(max_depth: int) -> int:
    if not isinstance(max_depth, int) or max_depth < -1:
        raise InvalidArgument(f"`max_depth` must be a number of levels (0, 1, 2 ...) or -1 for all, got {max_depth!r}.")
    return max_depth


def parse_batch_shape(batch: Any) -> Shape:
    """A tensor's shape, or the shapes in a list or tuple. Anything else gives "?"."""
    if isinstance(batch, list | tuple):
        return [parse_batch_shape(item) for item in batch]
    if getattr(batch, "is_nested", False) or not hasattr(batch, "shape"):
        return UNKNOWN_SIZE
    return list(batch.shape)


def get_human_readable_count(number: int) -> str:
    """A count in thousands, millions, billions or trillions: 1234 gives "1.2 K"."""
    for size, unit in ((10**12, "T"), (10**9, "B"), (10**6, "M"), (10**3, "K")):
        if number >= size:
            return f"{number / size:.1f} {unit}" if number < 100 * size else f"{int(number // size):,} {unit}"
    return f"{int(number)}  "


def get_formatted_model_size(total_model_size: float) -> str:
    return f"{total_model_size:,.3f}"


def format_totals(total: int, trainable: int, size: float, modes: dict[str, int], flops: int) -> dict[str, str]:
    return {
        "Trainable params": get_human_readable_count(trainable),
        "Non-trainable params": get_human_readable_count(total - trainable),
        "Total params": get_human_readable_count(total),
        "Total estimated model params size (MB)": get_formatted_model_size(size),
        "Modules in train mode": str(modes["train"]),
        "Modules in eval mode": str(modes["eval"]),
        "Total Flops": get_human_readable_count(flops),
    }


def format_table(columns: Columns, totals: dict[str, str]) -> str:
    titled = [[title, *cells] for title, cells in columns]
    widths = [max(map(len, column)) for column in titled]
    header, *rows = (" | ".join(map(str.ljust, row, widths)) for row in zip(*titled, strict=True))
    rule = "-" * (len(header) + 6)
    return "\n".join([header, rule, *rows, rule, *(f"{value:<10}{label}" for label, value in totals.items())])


def _count(parameters: Iterable[nn.Parameter]) -> int:
    return sum(weight.numel() for weight in parameters if not nn.parameter.is_lazy(weight))
