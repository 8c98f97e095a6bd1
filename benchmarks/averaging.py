"""What one EMA update costs beside torch's multi-tensor one and Lightning's, and the memory that each holds."""

import gc
import logging
import time
import warnings

import lightning.pytorch
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import truestep

SHAPES = {"200 layers of 16": (200, 16), "100 layers of 256": (100, 256), "8 layers of 2048": (8, 2048)}
UPDATES = 40


def live_bytes():
    gc.collect()
    tensors = (found for found in gc.get_objects() if issubclass(type(found), torch.Tensor))
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors}.values())


def timed(function, seconds):
    def run(*args):
        start = time.process_time()
        function(*args)
        seconds.append(time.process_time() - start)

    return run


def measure(name, layers, width):
    """The quickest update in milliseconds, and the extra memory in copies of the weights."""
    library = lightning.pytorch if name == "Lightning" else truestep

    class Model(library.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))

        def training_step(self, batch, batch_idx):
            return self.net[0].bias.sum()

        def configure_optimizers(self):
            return torch.optim.SGD([self.net[0].bias], lr=0.1)

    model, seconds = Model(), []
    before = live_bytes()
    if name == "torch":
        averaged = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.999), use_buffers=True)
        for _ in range(UPDATES):
            timed(averaged.update_parameters, seconds)(model)
    else:
        ema, hook = library.callbacks.EMAWeightAveraging(), HOOKS[name]
        setattr(ema, hook, timed(getattr(ema, hook), seconds))
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        library.Trainer(accelerator="cpu", max_epochs=1, callbacks=[ema], **quiet).fit(model, range(UPDATES))
    return min(seconds[1:]) * 1e3, (live_bytes() - before) / sum(weight.nbytes for weight in model.parameters())


HOOKS = {"truestep": "on_window_end", "Lightning": "on_train_batch_end"}

if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.disable()
    warnings.simplefilter("ignore")
    names = ("truestep", "torch", "Lightning")
    print("| Model | " + " | ".join(names) + " |\n|---|---|---|---|")
    for label, shape in SHAPES.items():
        cells = ("{:.2f} ms, {:.2f} copies".format(*measure(name, *shape)) for name in names)
        print(f"| {label} | " + " | ".join(cells) + " |")
