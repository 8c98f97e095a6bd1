"""Progress bars."""

from truestep.callbacks.progress.progress_bar import ProgressBar
from truestep.callbacks.progress.rich_progress import RichProgressBar
from truestep.callbacks.progress.tqdm_progress import TQDMProgressBar

__all__ = ["ProgressBar", "RichProgressBar", "TQDMProgressBar"]
