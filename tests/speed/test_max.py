"""`speed="max"` may change rounding, and nothing else."""

import logging
import threading

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adagrad, Adam, AdamW, RMSprop

from tests.kit import make_trainer
from tests.speed.kit import Net, assert_same_bits, every_step, fit, loader, outcome
from truestep.callbacks import ModelCheckpoint
from truestep.plugins.io import TorchCheckpointIO
from truestep.tuner import Tuner
from truestep.utilities.exceptions import InvalidArgument


def fused(trainer):
    return [bool(group.get("fused")) for optimizer in trainer.optimizers for group in optimizer.param_groups]


def assert_only_rounding_differs(make, tolerance=2e-5, **options):
    default = fit(make(), **options)
    random_state = torch.get_rng_state()
    fast = fit(make(), speed="max", **options)
    torch.testing.assert_close(outcome(fast), outcome(default), rtol=tolerance, atol=tolerance)
    assert torch.equal(torch.get_rng_state(), random_state)
    return fast


OPTIMIZERS = {
    "Adam": (Adam, {}),
    "Adam with everything": (Adam, {"amsgrad": True, "weight_decay": 0.1, "lr": torch.tensor(0.01)}),
    "AdamW": (AdamW, {"weight_decay": 0.5}),
    "SGD": (SGD, {}),
    "SGD maximizing": (SGD, {"maximize": True, "lr": 0.001, "weight_decay": 0.1}),
    "SGD with dampening": (SGD, {"momentum": 0.9, "dampening": 0.5}),
    "SGD with Nesterov": (SGD, {"momentum": 0.9, "nesterov": True}),
    "Adagrad": (Adagrad, {}),
    "RMSprop": (RMSprop, {}),
}


@pytest.mark.parametrize(("optimizer", "options"), OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_weights_rows_and_random_stream_agree(optimizer, options):
    assert_only_rounding_differs(lambda: Net(optimizer, **options), accumulate_grad_batches=2, gradient_clip_val=1)


@pytest.mark.parametrize("optimizer", [SGD, AdamW])
@pytest.mark.parametrize(("precision", "tolerance"), [("64-true", 1e-7), ("bf16-mixed", 0.02), ("bf16-true", 0.05)])
def test_other_precisions(optimizer, precision, tolerance):
    trainer = assert_only_rounding_differs(lambda: Net(optimizer, lr=0.03), tolerance, precision=precision)
    assert trainer.logger.of("val_loss")[-1][1] < trainer.logger.of("val_loss")[0][1]


@pytest.mark.parametrize("optimizer", [Adam, AdamW])
def test_an_open_choice_is_fused_and_only_on_request(optimizer):
    assert fused(fit(Net(optimizer), speed="max")) == [True]
    assert fused(fit(Net(optimizer))) == [False]


@pytest.mark.parametrize("choice", [{"fused": False}, {"foreach": False}, {"foreach": True}, {"fused": True}])
def test_the_users_choice_stands(choice):
    fast = fit(Net(**choice), speed="max")
    assert {name: fast.optimizers[0].param_groups[0][name] for name in choice} == choice
    assert_same_bits(outcome(fast), outcome(fit(Net(**choice))))


def test_a_choice_for_one_group_stands():
    def two_groups(parameters, lr):
        first, *rest = parameters
        return Adam([{"params": [first], "foreach": False}, {"params": rest}], lr)

    assert fused(fit(Net(two_groups), speed="max")) == [False, True]


def test_a_subclass_is_left_alone():
    class Own(Adam):
        pass

    assert fused(fit(Net(Own), speed="max")) == [False]


class Extra(Net):
    """One more parameter, which `term` adds to the loss."""

    def __init__(self, optimizer, values, term, **options):
        super().__init__(optimizer, **options)
        self.extra, self.term = nn.Parameter(values.clone()), term

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + self.term(self.extra, batch_idx)


def squares(extra, batch_idx):
    return extra.abs().square().sum()


RAMP = torch.linspace(-1, 2, 48)
EXTRAS = {
    "first used late": (RAMP, lambda extra, batch_idx: squares(extra, batch_idx) if batch_idx == 3 else 0),
    "transposed": (RAMP.reshape(6, 8).T, squares),
    "channels last": (RAMP.reshape(2, 6, 2, 2).to(memory_format=torch.channels_last), squares),
    "complex": (RAMP * (1 + 1j), squares),
    "double": (RAMP.double(), squares),
    "scalar": (torch.tensor(1.0), squares),
    "empty": (torch.ones(0), squares),
}


@pytest.mark.parametrize("options", [{"optimizer": Adam}, {"optimizer": SGD, "momentum": 0.9}], ids=["Adam", "SGD"])
@pytest.mark.parametrize(("values", "term"), EXTRAS.values(), ids=EXTRAS)
def test_odd_parameters(values, term, options):
    assert_only_rounding_differs(lambda: Extra(values=values, term=term, **options))


def test_sparse_gradients():
    def looked_up(extra, batch_idx):
        return nn.functional.embedding(torch.tensor([batch_idx]), extra, sparse=True).square().sum()

    assert_only_rounding_differs(lambda: Extra(SGD, RAMP.reshape(6, 8), looked_up))


def test_a_gradient_that_the_user_replaces_with_one_of_another_layout():
    class Replaces(Net):
        def on_before_optimizer_step(self, optimizer):
            self.body[0].weight.grad = self.body[0].weight.grad.T.contiguous().T

    assert_only_rounding_differs(Replaces)


def test_a_group_added_in_training():
    class Thaws(Net):
        def configure_optimizers(self):
            return Adam(self.body[-1].parameters(), 0.01)

        def on_train_epoch_end(self):
            if not self.current_epoch:
                self.optimizers().add_param_group({"params": self.body[0].parameters()})

    assert_only_rounding_differs(Thaws)


def test_it_says_what_it_turned_on(caplog):
    def said(model, *callbacks):
        caplog.clear()
        with caplog.at_level(logging.INFO, "truestep"):
            fit(model, *callbacks, speed="max")
        (line,) = [message for message in caplog.messages if "speed" in message]
        return "fused" in line, "background" in line, "stream" in line

    assert said(Net(), every_step()) == (True, True, False)
    assert not said(Net(foreach=False))[0]


def test_checkpoints_are_written_in_the_background_and_complete_when_fit_returns(monkeypatch):
    threads, save = set(), TorchCheckpointIO.save_checkpoint

    def noting(*args, **kwargs):
        threads.add(threading.current_thread())
        save(*args, **kwargs)

    monkeypatch.setattr(TorchCheckpointIO, "save_checkpoint", noting)
    fit(model := Net(), every_step(), speed="max")
    assert_same_bits(torch.load("step=18.ckpt")["state_dict"], model.state_dict())
    assert threads and threading.current_thread() not in threads


def test_a_save_by_hand_is_there_when_the_call_returns():
    fit(model := Net(), speed="max").save_checkpoint("by_hand.ckpt")
    assert_same_bits(torch.load("by_hand.ckpt")["state_dict"], model.state_dict())


def test_a_subclass_finds_the_file_that_it_has_saved():
    class Uploads(ModelCheckpoint):
        def _save_checkpoint(self, trainer, filepath):
            super()._save_checkpoint(trainer, filepath)
            steps.append(torch.load(filepath)["global_step"])

    steps = []
    fit(Net(), Uploads("."), speed="max")
    assert steps == [6, 12, 18]


@pytest.mark.parametrize("step", [2, 3, 7])
@pytest.mark.parametrize("options", [{"optimizer": AdamW}, {"optimizer": SGD, "momentum": 0.9}], ids=["AdamW", "SGD"])
def test_a_resume_is_exact(step, options):
    mode = {"speed": "max", "accumulate_grad_batches": 2}
    weights, rows = outcome(fit(Net(**options), every_step(), **mode))
    found, later_rows = outcome(fit(Net(**options), every_step(), ckpt_path=f"step={step}.ckpt", **mode))
    assert_same_bits((found, later_rows), (weights, rows[-len(later_rows) :]))


@pytest.mark.parametrize(("first", "second"), [({}, {"speed": "max"}), ({"speed": "max"}, {})])
def test_a_checkpoint_of_the_other_mode_resumes_fused(first, second):
    weights, _ = outcome(fit(Net(), every_step(), **first))
    resumed = fit(Net(), every_step(), ckpt_path="step=4.ckpt", **second)
    torch.testing.assert_close(outcome(resumed)[0], weights)
    assert fused(resumed) == [True]


def test_the_tuner_finds_the_same_losses():
    def losses(**options):
        tuner = Tuner(make_trainer(limit_val_batches=0, **options))
        return tuner.lr_find(Net(), loader(), num_training=20, max_lr=0.1, update_attr=False).results["loss"]

    assert losses(speed="max") == pytest.approx(losses(), rel=1e-4)


@pytest.mark.parametrize("speed", ["fast", "MAX", True, 2])
def test_another_word_is_refused(speed):
    with pytest.raises(InvalidArgument, match=r"speed.*max"):
        make_trainer(speed=speed)
