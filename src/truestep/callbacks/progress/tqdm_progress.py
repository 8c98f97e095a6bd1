"""The default progress bar."""

from __future__ import annotations

import math
import sys
from importlib.util import find_spec
from time import monotonic, time
from typing import Any

from truestep.callbacks.progress.paced import DRAW_INTERVAL, LINE_INTERVAL, PacedProgressBar
from truestep.engine.report import encodable
from truestep.utilities.exceptions import InvalidArgument

# torch has imported tqdm already, so this is free. Widgets are worth their import only in a notebook.
if "ipykernel" in sys.modules and find_spec("ipywidgets"):
    from tqdm.auto import tqdm
else:
    from tqdm import tqdm  # type: ignore[assignment]


def _is_live(bar: Any) -> bool:
    """Whether a bar's line can be drawn over, as in a terminal or a notebook."""
    stream = getattr(bar.fp, "_wrapped", bar.fp)
    notebook_stream = getattr(sys.modules.get("ipykernel.iostream"), "OutStream", ())
    if hasattr(bar, "container") or isinstance(stream, notebook_stream):
        return True
    return not getattr(stream, "closed", False) and hasattr(stream, "isatty") and stream.isatty()


class Tqdm(tqdm):  # type: ignore[type-arg]
    """A tqdm whose numbers keep their width, and which writes a plain line now and then when not on a terminal."""

    monitor_interval = 0  # no background thread

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._line_at = monotonic()
        self._line_state: object = None
        super().__init__(*args, **kwargs)

    @staticmethod
    def format_num(n: Any) -> str:
        """Three significant digits, padded with zeros to five characters so that the line does not jitter."""
        text = n if isinstance(n, str) else str(tqdm.format_num(n))
        if not isinstance(n, float | str) or not text.removeprefix("-").replace(".", "", 1).isdigit():
            return text
        return (text if "." in text or len(text) >= 5 else text + ".").ljust(5, "0")

    def show(self) -> None:
        """Draw now. In a log that is a line, unless the last line said the same."""
        if self.disable or _is_live(self):
            self.refresh()
        elif (state := (self.desc, self.n, self.postfix)) != self._line_state:
            self._line_at, self._line_state = monotonic(), state
            plain: dict[str, Any] = {**self.format_dict, "ncols": None, "ascii": True, "colour": None}
            print(encodable(self.format_meter(**plain), self.fp), file=self.fp, flush=True)

    def display(self, *args: Any, **kwargs: Any) -> Any:
        if _is_live(self):
            drawn = super().display(*args, **kwargs)
            self.delay = 0  # or `close` would take it that there is nothing to clear
            return drawn
        if not self.disable and monotonic() - self._line_at >= LINE_INTERVAL:
            self.show()
        return False

    def clear(self, nolock: bool = False) -> None:
        if not self.disable and not self.delay and _is_live(self):
            super().clear(nolock)

    def close(self) -> None:
        if not getattr(self, "disable", True) and not _is_live(self):
            if self.leave and self.n and not getattr(self.fp, "closed", False):
                self.show()
            self.leave = False
        super().close()


def convert_inf(x: float | None) -> float | None:
    """A total as tqdm takes it: None when it is not known."""
    return x if x is not None and math.isfinite(x) else None


def _bar_of(stage: str) -> Any:
    def get(self: TQDMProgressBar) -> Tqdm:
        if stage not in self._bars:
            self._open(stage)
        return self._bars[stage]

    def put(self: TQDMProgressBar, bar: Tqdm) -> None:
        self._bars[stage] = bar

    return property(get, put)


_SLOT = {"train": "train", "sanity": "val", "val": "val", "test": "test", "predict": "predict"}


class TQDMProgressBar(PacedProgressBar):
    """The default bar. On a terminal it is drawn up to ten times a second; in a log it is a line now and then.

    Args:
        refresh_rate: The bar moves this many batches at a time. 0 turns it off.
        process_position: Draw the bar this many pairs of lines lower, to leave room for other bars.
        leave: Keep each finished epoch's bar on the terminal.
    """

    BAR_FORMAT = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_noinv_fmt}{postfix}]"

    train_progress_bar = _bar_of("train")
    val_progress_bar = _bar_of("val")
    test_progress_bar = _bar_of("test")
    predict_progress_bar = _bar_of("predict")

    def __init__(self, refresh_rate: int = 1, process_position: int = 0, leave: bool = False) -> None:
        super().__init__(refresh_rate, leave)
        if not isinstance(process_position, int) or process_position < 0:
            raise InvalidArgument(f"`process_position` must be 0, 1, 2 ..., got {process_position!r}.")
        self._process_position = process_position
        self._bars: dict[str, Tqdm] = {}

    def __getstate__(self) -> dict[str, Any]:
        # A subclass may hold bars of its own.
        state = {name: None if hasattr(item, "format_meter") else item for name, item in super().__getstate__().items()}
        return {**state, "_bars": {}}

    @property
    def process_position(self) -> int:
        return self._process_position

    def init_sanity_tqdm(self) -> Tqdm:
        """Make the bar for the sanity check. Override these five methods to change how the bars look."""
        return self._new_bar(self.sanity_check_description, leave=False)

    def init_train_tqdm(self) -> Tqdm:
        """Make the bar for training."""
        return self._new_bar(self.train_description)

    def init_validation_tqdm(self) -> Tqdm:
        """Make the bar for validation. While fitting it lies under the training bar, and shows only if it lasts."""
        if self.trainer.state.fn == "fit":
            return self._new_bar(self.validation_description, leave=False, below=1, delay=DRAW_INTERVAL)
        return self._new_bar(self.validation_description)

    def init_test_tqdm(self) -> Tqdm:
        """Make the bar for testing."""
        return self._new_bar(self.test_description)

    def init_predict_tqdm(self) -> Tqdm:
        """Make the bar for prediction."""
        return self._new_bar(self.predict_description)

    def _new_bar(self, description: str, leave: bool = True, below: int = 0, delay: float = 0) -> Tqdm:
        return Tqdm(
            desc=description,
            position=2 * self.process_position + below,
            disable=self.is_disabled,
            leave=leave,
            delay=delay,
            dynamic_ncols=True,
            file=sys.stdout,
            smoothing=0,
            bar_format=self.BAR_FORMAT,
        )

    def print(self, *args: Any, sep: str = " ", **kwargs: Any) -> None:
        with Tqdm.external_write_mode(file=kwargs.get("file")):
            print(*args, sep=sep, **kwargs)

    def _open(self, stage: str) -> None:
        bar = self._bars.get(_SLOT[stage])
        if bar is None or bar.disable:  # a closed bar counts as disabled
            name = "validation" if stage == "val" else stage
            bar = self._bars[_SLOT[stage]] = getattr(self, f"init_{name}_tqdm")()
        self._stride = self.refresh_rate or 1
        if not bar.disable and (stage == "train" or "train" not in self._sweeps):
            self._set_pace(_is_live(bar))

    def _is_blank(self, stage: str) -> bool:
        bar = self._bars[_SLOT[stage]]
        return bar.total is None and not bar.n

    def _label(self, stage: str, description: str, total: int | None) -> None:
        bar = self._bars[_SLOT[stage]]
        bar.total = total
        if stage != "train":
            description += f" DataLoader {self._current_eval_dataloader_idx or 0}"
        bar.set_description(description, refresh=False)
        if hasattr(bar, "container"):  # a notebook widget learns its length only this way
            bar.reset(total)

    def _time_from(self, stage: str, done: int) -> None:
        bar = self._bars[_SLOT[stage]]
        bar.n = bar.initial = bar.last_print_n = done
        bar.start_t = bar.last_print_t = time()

    def _move(self, stage: str, done: int) -> None:
        self._bars[_SLOT[stage]].n = done

    def _draw(self, stage: str, metrics: dict[str, Any] | None) -> None:
        bar = self._bars[_SLOT[stage]]
        if metrics is not None:
            bar.set_postfix(metrics, refresh=False)
        getattr(bar, "show", bar.refresh)()  # a subclass may use a plain tqdm

    def _erase(self) -> None:
        for bar in self._bars.values():
            bar.clear()

    def _close(self, stage: str) -> None:
        if (bar := self._bars.get(_SLOT[stage])) is not None:
            bar.close()
