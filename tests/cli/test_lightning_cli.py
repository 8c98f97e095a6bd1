import contextlib
import copy
import inspect
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

import truestep
from tests.cli.parts import QUIET, Shift, Size, parts_for
from tests.tuner.subjects import Bowl
from truestep import Trainer
from truestep.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from truestep.cli import LightningCLI, ReduceLROnPlateau, SaveConfigCallback, instantiate_class, instantiate_module
from truestep.core import class_paths
from truestep.utilities.exceptions import InvalidArgument

ours = parts_for("truestep")
Net, Data = ours.Net, ours.Data
FIT = ["fit", *QUIET, "--trainer.max_epochs=1", "--trainer.logger=false", "--seed_everything=3"]
CONFIG = """
seed_everything: 7
trainer:
  max_epochs: 2
  log_every_n_steps: 1
  logger: {class_path: lightning.pytorch.loggers.CSVLogger, init_args: {save_dir: logs}}
  callbacks:
    - class_path: lightning.pytorch.callbacks.early_stopping.EarlyStopping
      init_args: {monitor: loss}
model:
  width: 4
  act: {class_path: torch.nn.LeakyReLU, init_args: {negative_slope: 0.5}}
  shape: [3, 4]
  size: large
  where: some/folder
data: {features: 5}
optimizer: {class_path: Adam, init_args: {lr: 1e-2}}
lr_scheduler: {class_path: StepLR, init_args: {step_size: 1}}
"""


def built(*args, cls=LightningCLI, **options):
    return cls(Net, Data, run=False, args=[*QUIET, "--seed_everything=3", *args], **options)


def trained(*args, **options):
    return LightningCLI(Net, Data, args=[*FIT, *args], **options).trainer.checkpoint_callback.best_model_path


@pytest.fixture
def theirs(monkeypatch):
    pytest.importorskip("lightning")
    parts = parts_for("lightning.pytorch")
    parser = parts.cli.LightningArgumentParser
    if not hasattr(parser, "instantiate_classes"):  # Lightning 2.6 uses names that jsonargparse 5 has changed.
        dump, save, added = parser.dump, parser.save, []
        for name, method in {
            "add_instantiator": lambda self, *args, subclasses=True: added.append((*args, subclasses)),
            "instantiate_classes": lambda self, config: self.instantiate(config, instantiators=added[-2:]),
            "dump": lambda *args, skip_none=False, **kwargs: dump(*args, **kwargs | {"skip_unset": False}),
            "save": lambda *args, skip_none=False, **kwargs: save(*args, **kwargs),
        }.items():
            monkeypatch.setattr(parser, name, method, raising=False)
        monkeypatch.setattr(parser.__base__, "instantiate_classes", parser.__base__.instantiate, raising=False)
    return parts


def test_same_run_as_lightning(theirs):
    Path("run.yaml").write_text(CONFIG)
    found = []
    for parts in (ours, theirs):

        class Linked(parts.cli.LightningCLI):
            def add_arguments_to_parser(self, parser, callbacks=parts.library.callbacks):
                parser.link_arguments("data.columns", "model.inputs", apply_on="instantiate")
                parser.add_lightning_class_args(callbacks.LearningRateMonitor, "rates")

        defaults = {"callbacks": parts.library.callbacks.Timer(), "max_steps": 7}
        cli = Linked(parts.Net, parts.Data, trainer_defaults=defaults, args=["fit", "-c", "run.yaml", *QUIET])
        checkpoint = torch.load(cli.trainer.checkpoint_callback.best_model_path)
        saved = yaml.safe_load(Path(cli.trainer.log_dir, "config.yaml").read_text())
        found.append(
            {
                "weights": [value.tolist() for value in cli.model.state_dict().values()],
                "hparams": {key: value for key, value in checkpoint.items() if "hyper" in key},
                "callbacks": [type(callback).__name__ for callback in cli.trainer.callbacks],
                "log": Path(cli.trainer.log_dir, "metrics.csv").read_text(),
                "config": {key: value for key, value in saved.items() if key != "trainer"},
            }
        )
    assert found[0] == found[1]


def test_departures_from_lightning(theirs, monkeypatch):
    for parts, departs in ((ours, True), (theirs, False)):

        def run(*args, parts=parts, saving=None):
            options = {"save_config_callback": saving, "args": [*FIT, *args]}
            return parts.cli.LightningCLI(parts.Net, parts.Data, **options)

        path = run("--model.label=saved", "--model.size=large").trainer.checkpoint_callback.best_model_path
        assert run(f"--ckpt_path={path}", "--model.label=typed").model.hparams.label == (
            "typed" if departs else "saved"
        )
        assert parts.Net.load_from_checkpoint(path).hparams.size == ("large" if departs else Size.large)
        Path("twice.yaml").write_text("model: {width: 4}\nmodel: {label: x}")
        for args, error in ((["--lr_scheduler=ConstantLR"], ValueError), (["-c", "twice.yaml"], SystemExit)):
            if departs:
                with pytest.raises(error):
                    run(*args)
            else:
                assert run(*args).model.hparams.width == 2
        saving = {"saving": parts.cli.SaveConfigCallback}
        shifted = ["--model.act=tests.cli.parts.Shift", f"--trainer.default_root_dir={parts.__name__}"]
        path = run(*shifted, **saving).trainer.checkpoint_callback.best_model_path
        with contextlib.nullcontext() if departs else pytest.raises(RuntimeError, match="NOT exist"):
            run(*shifted, f"--ckpt_path={path}", **saving)
        monkeypatch.setattr(class_paths, "_named_here", {})
        with pytest.raises(ValueError, match="Shift") if departs else contextlib.nullcontext():
            parts.Net.load_from_checkpoint(path)


def test_a_config_trains_as_the_same_program_would():
    Path("run.yaml").write_text(CONFIG)
    with pytest.warns(UserWarning, match="overridden"):
        cli = LightningCLI(Net, Data, args=["fit", "-c", "run.yaml", "--model.inputs=5", *QUIET])
    assert type(cli.trainer.callbacks[0]) is EarlyStopping
    truestep.seed_everything(7)
    model, data = Net(4, 5, torch.nn.LeakyReLU(0.5)), Data(features=5)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    model.configure_optimizers = lambda: ([optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)])
    Trainer(max_epochs=2, logger=False, enable_progress_bar=False, accelerator="cpu").fit(model, data)
    assert torch.equal(cli.model.layer.weight, model.layer.weight)
    again = LightningCLI(Net, Data, args=["fit", "-c", "logs/lightning_logs/version_0/config.yaml"])
    assert torch.equal(again.model.layer.weight, model.layer.weight)


def test_every_trainer_argument_is_offered_and_printed(capsys):
    with pytest.raises(SystemExit):
        LightningCLI(Net, Data, args=["fit", "--print_config"])
    printed = yaml.safe_load(capsys.readouterr().out)["trainer"]
    assert printed == {name: each.default for name, each in inspect.signature(Trainer).parameters.items()}


def test_trainer_values_keep_their_types():
    expected = {
        "limit_train_batches": ("1.0", 1.0),
        "limit_val_batches": ("1", 1),
        "val_check_interval": ("500 steps", "500 steps"),
        "max_steps": ("1_000", 1000),
        "max_time": ("{minutes: 2}", {"minutes": 2.0}),
        "num_nodes": ("1", 1),
        "precision": ("bf16-mixed", "bf16-mixed"),
        "gradient_clip_val": ("1e-1", 0.1),
        "deterministic": ("false", False),
        "fast_dev_run": ("true", True),
        "default_root_dir": ("out", "out"),
    }
    cli = built(*(f"--trainer.{name}={text}" for name, (text, _) in expected.items()))
    assert {name: repr(cli.config.trainer[name]) for name in expected} == {k: repr(v[1]) for k, v in expected.items()}
    assert not any(isinstance(callback, SaveConfigCallback) for callback in cli.trainer.callbacks)


def test_objects_in_trainer_arguments():
    trainer = built(
        *("--trainer.callbacks+=pytorch_lightning.callbacks.ModelCheckpoint", "--trainer.callbacks.save_top_k=-1"),
        "--trainer.logger=[{class_path: lightning.pytorch.loggers.csv_logs.CSVLogger, init_args: {save_dir: x}}]",
        "--trainer.strategy={class_path: lightning.pytorch.strategies.SingleDeviceStrategy}",
    ).trainer
    assert (type(trainer.checkpoint_callback), trainer.checkpoint_callback.save_top_k) == (ModelCheckpoint, -1)
    assert type(trainer.logger) is truestep.loggers.CSVLogger


def test_plugins_and_text_that_looks_like_a_class_path():
    plugins = "--trainer.plugins=[{class_path: lightning.pytorch.plugins.io.AsyncCheckpointIO}]"
    cli = built(plugins, "--model.label=lightning.pytorch.Trainer")
    assert type(cli.trainer.strategy.checkpoint_io) is truestep.plugins.AsyncCheckpointIO
    assert cli.model.hparams.label == "lightning.pytorch.Trainer"


def test_subcommands_hooks_and_functions():
    calls = []

    def make(width: int = 1) -> Net:
        return Net(width=width * 2)

    class Hooked(LightningCLI):
        def before_test(self):
            calls.append(self.trainer.state.fn)

        def after_test(self):
            calls.append(self.trainer.state.fn)

    cli = Hooked(make, Data, args=["test", *QUIET, "--model.width=3", "--verbose=false"])
    assert (calls, cli.model.layer.out_features, cli.config.test.seed_everything) == ([None, "test"], 6, 0)
    for name in ("validate", "predict"):
        args = {"subcommand": name, name: {"trainer": {"enable_progress_bar": False}}}
        assert LightningCLI(Net, Data, args=args).trainer.state.fn == name


def test_default_files_the_environment_and_interpolation(monkeypatch):
    pytest.importorskip("omegaconf")
    Path("defaults.yaml").write_text("model: {width: 6, inputs: '${model.width}'}")
    monkeypatch.setenv("PL_DATA__FEATURES", "6")
    options = {"default_config_files": ["defaults.yaml"], "default_env": True, "parser_mode": "omegaconf"}
    cli = built(parser_kwargs=options)
    assert (cli.model.layer.weight.shape, cli.datamodule.columns) == ((6, 6), 6)


@pytest.mark.filterwarnings("ignore:.*overridden")
def test_optimizers_are_new_at_each_call_and_follow_a_copy():
    model = built("--optimizer=Adam", "--lr_scheduler=truestep.cli.ReduceLROnPlateau", "--lr_scheduler.monitor=a").model
    first, second = model.configure_optimizers(), model.configure_optimizers()
    assert first["optimizer"] is not second["optimizer"] and first["lr_scheduler"]["monitor"] == "a"
    assert type(first["lr_scheduler"]["scheduler"]) is ReduceLROnPlateau
    twin = copy.deepcopy(model)
    assert twin.configure_optimizers()["optimizer"].param_groups[0]["params"][0] is twin.layer.weight
    with pytest.raises(ValueError, match="no optimizer"):
        built("--lr_scheduler=ConstantLR")


def test_linked_optimizers():
    class Two(truestep.LightningModule):
        def __init__(self, first: dict, second: dict):
            super().__init__()
            self.made = [instantiate_class([torch.ones(1)], init) for init in (first, second)]

    class Linked(LightningCLI):
        def add_arguments_to_parser(self, parser):
            parser.add_optimizer_args(torch.optim.Adam, "a", "model.first")
            parser.add_optimizer_args((torch.optim.SGD, torch.optim.RMSprop), "b", "model.second")

    made = Linked(Two, run=False, args=["--a.lr=0.5", "--b=RMSprop", "--b.lr=2"]).model.made
    assert [(type(each).__name__, each.defaults["lr"]) for each in made] == [("Adam", 0.5), ("RMSprop", 2)]


def test_a_config_is_never_overwritten_and_a_restart_needs_no_other_command():
    path = trained()
    first = Path("config.yaml").read_text()
    with pytest.raises(RuntimeError, match=r"config\.yaml to NOT exist"):
        trained("--model.width=3")
    for _ in range(2):
        trained(f"--ckpt_path={path}", "--trainer.max_epochs=2")
    assert sorted(path.name for path in Path().glob("config*")) == ["config.resumed-1.yaml", "config.yaml"]
    assert Path("config.yaml").read_text() == first
    trained("--model.width=3", save_config_kwargs={"overwrite": True})
    assert yaml.safe_load(Path("config.yaml").read_text())["model"]["width"] == 3


def test_saving_elsewhere_and_in_parts():
    class Elsewhere(SaveConfigCallback):
        def save_config(self, trainer, pl_module, stage):
            Path("elsewhere").write_text(f"{stage} {self.config.model.width}")

    trained(save_config_callback=Elsewhere, save_config_kwargs={"save_to_log_dir": False})
    assert Path("elsewhere").read_text() == "fit 2" and not Path("config.yaml").exists()
    with pytest.raises(ValueError, match="save_config"):
        trained(save_config_kwargs={"save_to_log_dir": False})
    Path("data.yaml").write_text("batch_size: 5")
    trained("--data=data.yaml", "--trainer.default_root_dir=out", save_config_kwargs={"multifile": True})
    assert yaml.safe_load(Path("out/data.yaml").read_text())["batch_size"] == 5


def test_the_saving_callback_pickles():
    saver = next(each for each in built().trainer.callbacks if isinstance(each, SaveConfigCallback))
    twin = pickle.loads(pickle.dumps(saver))
    assert twin.parser.dump(twin.config) == saver.parser.dump(saver.config)


def test_reloading_rebuilds_each_argument(monkeypatch):
    path = trained("--model={act: torch.nn.ELU, optimizer: Adam, shape: [3, 4], size: large, where: a/b}")
    monkeypatch.setattr(class_paths, "_named_here", {})
    assert torch.load(path, weights_only=True)["hyper_parameters"]["size"] == "large"
    model = Net.load_from_checkpoint(path, label="new")
    assert (type(model.act), type(model.configure_optimizers())) == (torch.nn.ELU, torch.optim.Adam)
    assert (model.given, model.hparams.label) == (((3, 4), Size.large, Path("a/b")), "new")
    assert type(instantiate_module(Net, model.hparams).act) is torch.nn.ELU
    assert Data.load_from_checkpoint(path).hparams.batch_size == 2


def test_a_users_class_needs_trust_in_another_process(monkeypatch):
    path = trained("--model.act=tests.cli.parts.Shift", "--model.act.by=2", save_config_callback=None)
    assert Net.load_from_checkpoint(path).act.by == 2
    monkeypatch.setattr(class_paths, "_named_here", {})
    for load in (Net.load_from_checkpoint, lambda path: trained(f"--ckpt_path={path}")):
        with pytest.raises(ValueError, match=r"tests\.cli\.parts\.Shift.*weights_only=False"):
            load(path)
    assert Net.load_from_checkpoint(path, act=Shift(5), size="large").given[1] is Size.large
    assert Net.load_from_checkpoint(path, act={"class_path": "tests.cli.parts.Shift"}).act.by == 1
    monkeypatch.setattr(class_paths, "_named_here", {})
    with torch.serialization.safe_globals([Shift]):
        assert Net.load_from_checkpoint(path).act.by == 2
    monkeypatch.setattr(class_paths, "_named_here", {})
    assert Net.load_from_checkpoint(path, weights_only=False).act.by == 2


@pytest.mark.parametrize(
    "entry",
    [
        {"_class_path": "planted.Thing"},
        {"act": "{class_path: planted.Thing}"},
        {"optimizer": "planted.make"},
        {"act": {"class_path": "torch.nn.TransformerEncoderLayer", "init_args": {"activation": "planted.make"}}},
    ],
)
def test_nothing_that_a_checkpoint_names_is_imported(entry, tmp_path, monkeypatch):
    Path("planted.py").write_text("open('marker', 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    torch.save({"state_dict": {}, "hyper_parameters": {"_instantiator": "planted.make", **entry}}, "a.ckpt")
    with pytest.raises(ValueError, match="planted"):
        Net.load_from_checkpoint("a.ckpt")
    assert not Path("marker").exists()


def test_a_subclass_with_links_reloads_through_its_base():
    class Linked(LightningCLI):
        def add_arguments_to_parser(self, parser):
            parser.link_arguments("data.columns", "model.init_args.inputs", apply_on="instantiate")
            parser.link_arguments("data.columns", "model.init_args.act.init_args.by", float, apply_on="instantiate")

    args = [*FIT, "--model=cli_parts_truestep.Wider", "--model.act=tests.cli.parts.Shift", "--data.features=4"]
    cli = Linked(Net, Data, subclass_mode_model=True, args=[*args, "--model.extra=2"])
    model = Net.load_from_checkpoint(cli.trainer.checkpoint_callback.best_model_path)
    assert (type(model), model.hparams.extra, model.layer.in_features, model.act.by) == (ours.Wider, 2, 4, 4.0)


@pytest.mark.parametrize("model", [[], ["--model=cli_parts_truestep.Net"]])
def test_a_checkpoints_hyperparameters_are_defaults(model):
    options = {"subclass_mode_model": bool(model), "save_config_callback": None}
    path = trained(*model, "--model.width=5", "--model.label=saved", "--model.act=torch.nn.ELU", **options)
    cli = LightningCLI(
        Net, Data, args=["test", *QUIET, *model, f"--ckpt_path={path}", "--model.label=plain"], **options
    )
    assert (cli.model.layer.out_features, cli.model.hparams.label, type(cli.model.act)) == (5, "plain", torch.nn.ELU)


def test_hyperparameters_saved_as_objects_are_defaults_too():
    options = {"load_from_checkpoint_support": False, "save_config_callback": None}
    path = trained("--model.width=5", "--model.size=large", "--model.optimizer=SGD", **options)
    cli = LightningCLI(Net, Data, args=["test", *QUIET, f"--ckpt_path={path}"], **options)
    assert (cli.model.hparams.width, cli.model.hparams.size) == (5, Size.large)


def test_lightning_is_not_imported_and_a_missing_parser_is_named():
    script = """
import sys
from truestep.core.class_paths import import_path
sys.modules["jsonargparse"] = None
import truestep.cli
print(import_path("lightning.pytorch.callbacks.lr_monitor.LearningRateMonitor"), "lightning" in sys.modules)
truestep.cli.LightningCLI()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == [f"{LearningRateMonitor.__module__}.LearningRateMonitor", "False"]
    assert "pip install 'jsonargparse[signatures]'" in done.stderr


def test_fit_runs_the_searches_that_the_config_asks_for():
    flags = [*FIT, "--trainer.auto_lr_find=true", "--trainer.auto_scale_batch_size=power", "--model.room=4"]
    cli = LightningCLI(Bowl, args=flags)
    assert cli.model.lr != 0.01 and (cli.model.rates[-1], cli.model.sizes[-1]) == (cli.model.lr, 4)
    with pytest.raises(InvalidArgument, match="`--optimizer` does not read"):
        LightningCLI(Bowl, args=[*flags, "--optimizer=SGD"])


def test_an_override_of_a_private_method_is_refused():
    class Custom(LightningCLI):
        def _dump_config(self):
            pass

    with pytest.raises(NotImplementedError, match="_dump_config"):
        Custom(Net, Data, args=FIT)
