import pytest
import torch

from tests.kit import Tally, make_trainer, numbers, ones
from truestep.callbacks import EarlyStopping
from truestep.utilities.exceptions import MisconfigurationException


def test_without_a_trainer():
    model = Tally()
    assert (model.global_step, model.current_epoch, model.logger, model.loggers) == (0, 0, None, [])
    with pytest.raises(RuntimeError, match="not attached"):
        _ = model.trainer
    with pytest.warns(UserWarning, match="records nothing"):
        model.log("x", 1)


def test_device_and_dtype_follow_a_parents_moves():
    model = Tally()
    torch.nn.Sequential(model).double().to("meta")
    assert (model.dtype, model.device.type) == (torch.float64, "meta")


def test_a_child_module_shares_the_trainer():
    model, trainer = Tally(), make_trainer(max_epochs=1)
    model.child = Tally()
    trainer.fit(model, ones(2))
    assert model.child.trainer is trainer and model.child.global_step == 2


def test_freeze_and_unfreeze():
    model = Tally()
    model.freeze()
    assert not model.w.requires_grad and not model.training
    model.unfreeze()
    assert model.w.requires_grad and model.training


def test_configure_callbacks_replaces_the_trainers_of_that_class():
    class Brings(Tally):
        def configure_callbacks(self):
            return EarlyStopping("score", patience=1)

    model, trainer = Brings(score=lambda w: 0), make_trainer(EarlyStopping("score", patience=5), max_epochs=9)
    trainer.fit(model, ones(1), ones(1))
    assert (model.w, len(trainer.early_stopping_callbacks)) == (2, 1)


def test_all_gather_on_one_process_makes_tensors():
    model = Tally()
    make_trainer().validate(model, ones(1), verbose=False)
    gathered = model.all_gather({"a": [1, torch.ones(2)]})
    assert [item.shape for item in gathered["a"]] == [(), (2,)]


def test_own_clipping_and_its_conflict_with_the_trainers():
    class Clips(Tally):
        def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
            self.clip_gradients(optimizer, 2, "value")

    make_trainer(max_epochs=1).fit(model := Clips(), numbers([9]))
    assert model.w == 2
    with pytest.raises(MisconfigurationException, match="one place"):
        make_trainer(max_epochs=1, gradient_clip_val=1).fit(model, ones(1))


def test_manual_backward_needs_manual_optimization():
    with pytest.raises(MisconfigurationException, match="automatic_optimization"):
        Tally().manual_backward(torch.ones(()))


def test_count_samples_decides_what_a_sample_is():
    class Doubles(Tally):
        def count_samples(self, batch):
            return 2

    make_trainer(max_steps="6 samples").fit(model := Doubles(), ones(9))
    assert model.w == 3
