import pytest
import torch
from torch import nn

from tests.callbacks.backbone import (
    BOTH,
    OURS,
    THEIRS,
    assert_parity,
    assert_resumes_anywhere,
    assert_same_weights,
    fit,
    net_class,
    points,
    saver,
)
from tests.kit import Tally, make_trainer, ones
from truestep.callbacks import BackboneFinetuning, BaseFinetuning, LambdaCallback, ModelPruning
from truestep.tuner import Tuner
from truestep.utilities.exceptions import InvalidArgument, MisconfigurationException


def staged(callbacks):
    class Staged(callbacks.BaseFinetuning):
        def freeze_before_training(self, pl_module):
            self.freeze(pl_module.backbone, train_bn=False)

        def finetune_function(self, pl_module, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(pl_module.backbone[3], optimizer, initial_denom_lr=4)
            if epoch == 2:
                self.unfreeze_and_add_param_group([pl_module.backbone[:2]], optimizer, lr=0.02)
            if epoch == 3:
                self.freeze(pl_module.head)

    return Staged()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"backbone_initial_ratio_lr": 0.6},
        {"backbone_initial_ratio_lr": 0.6, "should_align": False},
        {"backbone_initial_lr": 0.001, "train_bn": False, "lambda_func": lambda epoch: epoch + 0.5},
    ],
)
def test_backbone_finetuning_is_lightnings(options):
    assert_parity(lambda callbacks: callbacks.BackboneFinetuning(1, **options))


def test_a_staged_thaw_is_lightnings():
    assert_parity(staged)


@pytest.mark.parametrize("train_bn", [True, False])
def test_the_static_methods_are_lightnings(train_bn):
    seen = []
    for kit in BOTH:
        tools, net = kit.callbacks.BaseFinetuning, net_class(kit.lib)()
        net.scale = nn.Parameter(torch.ones(1))
        tools.freeze([net.backbone, [nn.ModuleDict({"a": net.head})]], train_bn)
        tools.freeze_module(net)
        frozen = [value.shape for value in tools.filter_params(net, train_bn, requires_grad=False)]
        flat = [type(module).__name__ for module in tools.flatten_modules(net)]
        seen.append((frozen, flat, net.backbone[1].track_running_stats))
    assert seen[0] == seen[1]


def test_a_sequential_with_a_parameter_of_its_own_is_frozen_whole():
    left = []
    for kit in BOTH:
        layers = nn.Sequential(nn.Linear(1, 1))
        layers.scale = nn.Parameter(torch.ones(1))
        kit.callbacks.BaseFinetuning.freeze(layers)
        left.append(layers.scale.requires_grad)
    assert left == [False, True]


def test_a_tied_weight_joins_once_and_a_held_one_not_at_all():
    first, second = nn.Linear(1, 1), nn.Linear(1, 1)
    second.weight = first.weight
    optimizer = torch.optim.SGD([first.bias], 1.0)
    with pytest.warns(UserWarning, match="1 of the parameters"):
        BaseFinetuning.unfreeze_and_add_param_group(iter([first, second]), optimizer)
    assert [(len(group["params"]), group["lr"]) for group in optimizer.param_groups] == [(1, 1.0), (2, 0.1)]


@pytest.mark.parametrize(
    ("make", "flags"),
    [
        (lambda: [BackboneFinetuning(2)], {}),
        (lambda: [staged(OURS.callbacks)], {"accumulate_grad_batches": 2}),
        (lambda: [BackboneFinetuning(1), LambdaCallback(on_train_epoch_start=lambda *_: None)], {}),
        (lambda: [BackboneFinetuning(2), ModelPruning("l1_unstructured", amount=0.2)], {}),
    ],
)
def test_resume_is_exact_before_at_and_after_the_thaw(make, flags):
    assert_resumes_anywhere(make, **flags)


def test_a_resumed_backbone_goes_on_training():
    for kit, trains in zip(BOTH, (True, False), strict=True):
        fit(kit, kit.callbacks.BackboneFinetuning(1), max_epochs=2).trainer.save_checkpoint("two.ckpt")
        resumed = fit(kit, kit.callbacks.BackboneFinetuning(1), ckpt_path="two.ckpt")
        assert resumed.backbone[0].weight.requires_grad == trains


@pytest.mark.parametrize(("writer", "reader"), [(OURS, THEIRS), (THEIRS, OURS)])
def test_each_library_rebuilds_the_groups_of_the_other(writer, reader):
    first = fit(writer, writer.callbacks.BackboneFinetuning(1), max_epochs=2)
    first.trainer.save_checkpoint("two.ckpt")
    model = fit(reader, reader.callbacks.BackboneFinetuning(1), ckpt_path="two.ckpt")
    assert [len(group["params"]) for group in model.trainer.optimizers[0].param_groups] == [4, 4]
    assert reader is THEIRS or not torch.equal(model.backbone[0].weight, first.backbone[0].weight)


def test_a_second_fit_keeps_the_backbone_thawed():
    for kit, groups in zip(BOTH, (2, 1), strict=True):
        model = fit(kit, kit.callbacks.BackboneFinetuning(1), max_epochs=2)
        model.trainer.test(model, points(), verbose=False)
        model.trainer.fit_loop.max_epochs = 3
        model.trainer.fit(model, points())
        assert len(model.trainer.optimizers[0].param_groups) == groups
        assert model.backbone[0].weight.requires_grad == (kit is OURS)


def test_a_callback_used_again_starts_afresh():
    callback = BackboneFinetuning(1)
    assert_same_weights(fit(OURS, callback), fit(OURS, callback))


def test_a_parameter_from_outside_the_module_keeps_its_place():
    class WithOutsider(net_class(OURS.lib)):
        def configure_optimizers(self):
            self.outsiders = [nn.Parameter(torch.ones(1))]
            return torch.optim.Adam([*self.outsiders, *self.head.parameters()])

    fit(OURS, BackboneFinetuning(0), saver(OURS), model=WithOutsider(), max_epochs=1)
    model = fit(OURS, BackboneFinetuning(0), model=WithOutsider(), ckpt_path="saved/02-epoch.ckpt")
    assert model.trainer.optimizers[0].param_groups[0]["params"][0] is model.outsiders[0]


def test_a_rate_search_leaves_no_thaw_or_mask_behind():
    def make():
        return BackboneFinetuning(1), ModelPruning("l1_unstructured", amount=0.2)

    torch.manual_seed(0)
    model, trainer = net_class(OURS.lib)(), make_trainer(*make(), max_epochs=4)
    Tuner(trainer).lr_find(model, points(), num_training=8, update_attr=False)
    trainer.fit(model, points(shuffle=True))
    assert_same_weights(model, fit(OURS, *make()))


def test_bad_input_is_refused():
    with pytest.raises(MisconfigurationException, match=r"self\.backbone"):
        make_trainer(BackboneFinetuning(), max_epochs=1).fit(Tally(), ones(1))
    with pytest.raises(InvalidArgument, match="-1"):
        BackboneFinetuning(-1)
    with pytest.raises(InvalidArgument, match="'backbone'"):
        BaseFinetuning.freeze("backbone")
