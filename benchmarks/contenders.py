"""One training program, written for each library as its users would write it.

Every method takes a fresh network, a loader and a folder. `interrupt` trains for `steps` and saves; `resume` loads that
and trains for `MORE_STEPS`. A library lacks the methods for which it has no tool.
"""

import importlib
from itertools import islice

import torch
from accelerate import Accelerator
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint, FastaiLRFinder
from ignite.metrics import Average
from networks import loss_of
from torch.utils.data import DataLoader

LOG_EVERY = 50
MORE_STEPS = 20
LOWEST_RATE, HIGHEST_RATE = 1e-6, 1e-2


def adam(network):
    return torch.optim.Adam(network.parameters(), lr=1e-3)


def update(network, optimizer, batch, backward=torch.Tensor.backward):
    loss = loss_of(network, batch)
    optimizer.zero_grad()
    backward(loss)
    optimizer.step()
    return loss


def train(network, optimizer, batches, backward=torch.Tensor.backward):
    logged = []
    for step, batch in enumerate(batches, 1):
        loss = update(network, optimizer, batch, backward)
        if step % LOG_EVERY == 0:
            logged.append(loss.item())
    return logged


class Plain:
    def fit(self, network, loader, folder):
        train(network, adam(network), loader)

    @torch.inference_mode()
    def validate(self, network, loader, folder):
        network.eval()
        return float(sum(loss_of(network, batch) for batch in loader)) / len(loader)

    @torch.inference_mode()
    def predict(self, network, loader, folder):
        network.eval()
        return [network(inputs) for inputs, _ in loader]

    def interrupt(self, network, loader, folder, steps):
        train(network, optimizer := adam(network), islice(loader, steps))
        torch.save([network.state_dict(), optimizer.state_dict()], folder / "state.pt")

    def resume(self, network, loader, folder, steps):
        optimizer = adam(network)
        for part, state in zip((network, optimizer), torch.load(folder / "state.pt"), strict=True):
            part.load_state_dict(state)
        train(network, optimizer, islice(loader, MORE_STEPS))

    def lr_find(self, network, loader, folder, steps):
        weights = {name: tensor.clone() for name, tensor in network.state_dict().items()}
        optimizer, losses = adam(network), []
        for step, batch in enumerate(islice(loader, steps)):
            optimizer.param_groups[0]["lr"] = LOWEST_RATE * (HIGHEST_RATE / LOWEST_RATE) ** (step / steps)
            losses.append(update(network, optimizer, batch).item())
        network.load_state_dict(weights)
        return losses


class Accelerate:
    def fit(self, network, loader, folder):
        accelerator = Accelerator(cpu=True)
        train(*accelerator.prepare(network, adam(network), loader), accelerator.backward)

    def validate(self, network, loader, folder):
        return Plain().validate(*Accelerator(cpu=True).prepare(network, loader), folder)

    def predict(self, network, loader, folder):
        return Plain().predict(*Accelerator(cpu=True).prepare(network, loader), folder)

    def interrupt(self, network, loader, folder, steps):
        accelerator = Accelerator(cpu=True)
        network, optimizer, loader = accelerator.prepare(network, adam(network), loader)
        train(network, optimizer, islice(loader, steps), accelerator.backward)
        accelerator.save_state(folder / "state")

    def resume(self, network, loader, folder, steps):
        accelerator = Accelerator(cpu=True)
        network, optimizer, loader = accelerator.prepare(network, adam(network), loader)
        accelerator.load_state(folder / "state")
        rest = accelerator.skip_first_batches(loader, steps)
        train(network, optimizer, islice(rest, MORE_STEPS), accelerator.backward)


class Ignite:
    def parts(self, network):
        optimizer, logged = adam(network), []
        engine = Engine(lambda _, batch: update(network, optimizer, batch).detach())
        engine.on(Events.ITERATION_COMPLETED(every=LOG_EVERY))(lambda: logged.append(engine.state.output.item()))
        return {"trainer": engine, "model": network, "optimizer": optimizer}

    def train_until(self, engine, loader, step):
        engine.on(Events.ITERATION_COMPLETED(once=step))(lambda: engine.terminate())
        engine.run(loader, max_epochs=1)

    def fit(self, network, loader, folder):
        self.parts(network)["trainer"].run(loader)

    @torch.inference_mode()
    def validate(self, network, loader, folder):
        network.eval()
        engine = Engine(lambda _, batch: loss_of(network, batch))
        Average().attach(engine, "loss")
        return engine.run(loader).metrics

    @torch.inference_mode()
    def predict(self, network, loader, folder):
        network.eval()
        predictions = []
        Engine(lambda _, batch: predictions.append(network(batch[0]))).run(loader)
        return predictions

    def interrupt(self, network, loader, folder, steps):
        parts = self.parts(network)
        self.train_until(parts["trainer"], loader, steps)
        torch.save({name: part.state_dict() for name, part in parts.items()}, folder / "state.pt")

    def resume(self, network, loader, folder, steps):
        parts = self.parts(network)
        Checkpoint.load_objects(parts, folder / "state.pt")
        self.train_until(parts["trainer"], loader, steps + MORE_STEPS)

    def lr_find(self, network, loader, folder, steps):
        parts, finder = self.parts(network), FastaiLRFinder()
        rates = {"start_lr": LOWEST_RATE, "end_lr": HIGHEST_RATE, "diverge_th": 1e9}
        with finder.attach(parts.pop("trainer"), parts, num_iter=steps, **rates) as engine:
            engine.run(loader)
        return finder.get_results()


class Framework:
    """truestep or Lightning, which run the same code."""

    def __init__(self, package, **options):
        self.library, self.options = importlib.import_module(package), options
        self.tuner = importlib.import_module(f"{package}.tuner").Tuner
        self.logger = importlib.import_module(f"{package}.loggers").CSVLogger

        class Model(self.library.LightningModule):
            def __init__(self, network, dataset=None):
                super().__init__()
                self.network, self.dataset, self.batch_size = network, dataset, 2

            def training_step(self, batch, batch_idx):
                loss = loss_of(self.network, batch)
                self.log("loss", loss)
                return loss

            def validation_step(self, batch, batch_idx):
                self.log("val_loss", loss_of(self.network, batch))

            def predict_step(self, batch, batch_idx):
                return self.network(batch[0])

            def configure_optimizers(self):
                return adam(self.network)

        class Sized(Model):
            validation_step = self.library.LightningModule.validation_step  # Or Lightning's search wants its loader.

            def train_dataloader(self):
                return DataLoader(self.dataset, self.batch_size, shuffle=True)

        self.model, self.sized_model = Model, Sized

    def trainer(self, folder, max_steps=-1, saver=None):
        return self.library.Trainer(
            accelerator="cpu",
            max_epochs=1,
            max_steps=max_steps,
            default_root_dir=folder,
            logger=self.logger(folder),
            callbacks=saver,
            enable_checkpointing=saver is not None,
            enable_progress_bar=False,
            enable_model_summary=False,
            **self.options,
        )

    def fit(self, network, loader, folder):
        self.trainer(folder).fit(self.model(network), loader)

    def validate(self, network, loader, folder):
        return self.trainer(folder).validate(self.model(network), loader, verbose=False)

    def predict(self, network, loader, folder):
        return self.trainer(folder).predict(self.model(network), loader)

    def interrupt(self, network, loader, folder, steps):
        saver = self.library.callbacks.ModelCheckpoint(folder, "state", every_n_train_steps=steps)
        self.trainer(folder, steps, saver).fit(self.model(network), loader)

    def resume(self, network, loader, folder, steps):
        self.trainer(folder, steps + MORE_STEPS).fit(self.model(network), loader, ckpt_path=folder / "state.ckpt")

    def lr_find(self, network, loader, folder, steps):
        rates = {"min_lr": LOWEST_RATE, "max_lr": HIGHEST_RATE, "early_stop_threshold": None}
        tuner = self.tuner(self.trainer(folder))
        return tuner.lr_find(self.model(network), loader, num_training=steps, update_attr=False, **rates)

    def scale_batch_size(self, network, loader, folder):
        model = self.sized_model(network, loader.dataset)
        return self.tuner(self.trainer(folder)).scale_batch_size(model, max_trials=6)
