import logging

import pytest
import torch
from torch.nn.utils import prune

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
from truestep.callbacks import EMAWeightAveraging, LambdaCallback, ModelCheckpoint, ModelPruning
from truestep.demos import BoringModel
from truestep.utilities.exceptions import InvalidArgument, MisconfigurationException

NO_TICKET = {"use_lottery_ticket_hypothesis": False}
LOCAL = {"use_global_unstructured": False}


def zeros(model):
    return sum(int((value == 0).sum()) for value in model.parameters())


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("l1_unstructured", NO_TICKET),
        ("random_unstructured", {**NO_TICKET, **LOCAL, "parameter_names": ["weight"]}),
        (prune.L1Unstructured, {**NO_TICKET, "make_pruning_permanent": False, "amount": 3}),
        ("L1_unstructured", {**NO_TICKET, "amount": lambda epoch: epoch / 10, "apply_pruning": lambda e: e != 2}),
        ("l1_unstructured", {**NO_TICKET, "prune_on_train_epoch_end": False}),
        ("l1_unstructured", {"use_lottery_ticket_hypothesis": lambda epoch: epoch == 1}),
        ("l1_unstructured", {"resample_parameters": True}),
    ],
)
@pytest.mark.parametrize("validate", [False, True])
def test_weights_are_lightnings(method, options, validate):
    options = {"amount": 0.2, **options}
    assert_parity(lambda callbacks: callbacks.ModelPruning(method, **options), validate=validate)


@pytest.mark.parametrize("method", ["ln_structured", "random_structured"])
def test_structured_pruning_of_chosen_layers_is_lightnings(method):
    models = []
    for kit in BOTH:
        torch.manual_seed(0)
        model = net_class(kit.lib)()
        options = {"amount": 1, "pruning_dim": 0, "pruning_norm": 2, **LOCAL, **NO_TICKET}
        models.append(
            fit(kit, kit.callbacks.ModelPruning(method, [(model.backbone[0], "weight")], **options), model=model)
        )
    assert_same_weights(*models)
    assert zeros(models[0]) == 4 * 3


def test_every_lottery_round_goes_back_to_the_initial_weights():
    for kit, goes_back in zip(BOTH, (True, False), strict=True):
        torch.manual_seed(0)
        initial = net_class(kit.lib)().head.weight
        final = fit(kit, kit.callbacks.ModelPruning("l1_unstructured", amount=0.1)).head.weight
        assert torch.equal(final, initial * (final != 0)) == goes_back


@pytest.mark.parametrize(
    ("method", "options", "flags"),
    [
        ("l1_unstructured", {**NO_TICKET, "parameter_names": ["weight"]}, {"accumulate_grad_batches": 2}),
        ("l1_unstructured", {"make_pruning_permanent": False, "apply_pruning": lambda epoch: epoch > 0}, {}),
        ("random_unstructured", {"resample_parameters": True, "prune_on_train_epoch_end": False}, {"validate": True}),
    ],
)
def test_resume_is_exact_before_at_and_after_pruning(method, options, flags):
    def make():
        replayed = LambdaCallback(on_train_epoch_start=lambda *_: None)
        return [ModelPruning(method, amount=0.2, **options), *([replayed] if "parameter_names" in options else [])]

    assert_resumes_anywhere(make, **flags)


@pytest.mark.parametrize("permanent", [True, False])
@pytest.mark.parametrize("steps", [1, 3, 4])
def test_a_longer_run_carries_on_as_if_the_limit_had_not_been_there(steps, permanent):
    def make():
        return ModelPruning("l1_unstructured", amount=0.2, make_pruning_permanent=permanent, **NO_TICKET)

    short = fit(OURS, make(), ModelCheckpoint("saved", save_last=True), max_steps=steps)
    short.trainer.save_checkpoint("after.ckpt")
    whole = fit(OURS, make())
    assert_same_weights(whole, fit(OURS, make(), ModelCheckpoint("saved"), seed=1, ckpt_path="saved/last.ckpt"))
    assert_same_weights(whole, fit(OURS, make(), ModelCheckpoint("saved"), model=short, ckpt_path="after.ckpt"))


def test_a_validation_that_runs_again_prunes_once():
    def make():
        return ModelPruning("random_unstructured", amount=0.2, prune_on_train_epoch_end=False, **NO_TICKET)

    save = LambdaCallback(
        on_validation_epoch_end=lambda trainer, _: trainer.save_checkpoint(f"{trainer.global_step}.ckpt")
    )
    whole = fit(OURS, make(), save, validate=True)
    for path in ("2.ckpt", "4.ckpt"):
        assert_same_weights(whole, fit(OURS, make(), validate=True, seed=1, ckpt_path=path))


def test_a_resumed_run_keeps_its_masks():
    for kit, keeps in zip(BOTH, (True, False), strict=True):

        def make(kit=kit):
            return kit.callbacks.ModelPruning("l1_unstructured", apply_pruning=lambda epoch: not epoch, **NO_TICKET)

        whole = fit(kit, make(), saver(kit))
        assert (zeros(fit(kit, make(), ckpt_path="saved/04-epoch.ckpt")) == zeros(whole)) == keeps


def test_lightnings_masked_checkpoint_resumes_only_here():
    def make(kit):
        return kit.callbacks.ModelPruning(
            "l1_unstructured", apply_pruning=lambda epoch: not epoch, make_pruning_permanent=False
        )

    theirs = fit(THEIRS, make(THEIRS), saver(THEIRS), max_epochs=2)
    ours = fit(OURS, make(OURS), ckpt_path="saved/04-epoch.ckpt")
    assert torch.equal(ours.head.weight_mask, theirs.head.weight_mask)
    with pytest.raises(RuntimeError, match="weight_mask"):
        fit(THEIRS, make(THEIRS), ckpt_path="saved/04-epoch.ckpt")


@pytest.mark.parametrize("permanent", [True, False])
def test_a_checkpoint_has_lightnings_weights_and_can_be_evaluated(permanent):
    saved = []
    for kit in reversed(BOTH):
        callback = kit.callbacks.ModelPruning("l1_unstructured", make_pruning_permanent=permanent, **NO_TICKET)
        model = fit(kit, callback, saver(kit), max_epochs=1)
        saved.append(dict(torch.load("saved/02-epoch.ckpt")["state_dict"]))
    torch.testing.assert_close(*saved, rtol=0, atol=0)
    score = model.trainer.test(model, points(), verbose=False)
    assert model.trainer.test(net_class(OURS.lib)(), points(), "saved/02-epoch.ckpt", verbose=False) == score
    assert model.trainer.test(model, points(), "saved/01-batch0.ckpt", verbose=False) != score
    assert not zeros(model)
    assert not model.head._load_state_dict_pre_hooks


def test_a_file_of_weights_alone_is_plain_too():
    for kit, plain in zip(BOTH, (True, False), strict=True):
        saving = kit.callbacks.ModelCheckpoint(kit.lib.__name__, save_weights_only=True)
        fit(kit, kit.callbacks.ModelPruning("l1_unstructured"), saving, max_epochs=1)
        assert ("head.weight" in torch.load(saving.best_model_path)["state_dict"]) == plain


def test_validate_alone_prunes_nothing():
    for kit, prunes in zip(BOTH, (False, True), strict=True):
        model = net_class(kit.lib)()
        callback = kit.callbacks.ModelPruning("l1_unstructured", prune_on_train_epoch_end=False)
        kit.make_trainer(callback).validate(model, points(), verbose=False)
        assert prune.is_pruned(model) == prunes


def test_verbose_reports_the_sparsity(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("truestep"), "propagate", True)
    with caplog.at_level(logging.INFO, "truestep"):
        fit(OURS, ModelPruning("l1_unstructured", parameter_names=["bias"], amount=7, verbose=2), max_epochs=1)
    assert "Pruned: 0/21 (0.00%) -> 7/21 (33.33%)" in caplog.text
    assert "out_features=4, bias=True).bias` with amount=7" in caplog.text


@pytest.mark.parametrize(
    ("method", "options", "named"),
    [
        ("l2", {}, "l1_unstructured"),
        ("ln_structured", {}, "pruning_dim"),
        ("ln_structured", {"pruning_dim": 0}, "pruning_norm"),
        ("random_structured", {"pruning_dim": 0}, "use_global_unstructured"),
        ("l1_unstructured", {"parameter_names": ["scale"]}, "scale"),
        ("l1_unstructured", {"amount": 1.5}, "1.5"),
        ("l1_unstructured", {"verbose": 3}, "verbose"),
    ],
)
def test_bad_arguments_are_refused(method, options, named):
    with pytest.raises(InvalidArgument, match=named):
        ModelPruning(method, **options)


def test_targets_that_the_model_lacks_are_refused():
    with pytest.raises(InvalidArgument, match="parameters_to_prune"):
        fit(OURS, ModelPruning("l1_unstructured", [(torch.nn.Linear(1, 1), "weight")]))
    with pytest.raises(MisconfigurationException, match="nothing to prune"):
        make_trainer(ModelPruning("l1_unstructured"), max_epochs=1).fit(Tally(), ones(1))


def test_an_average_may_not_bring_pruned_weights_back():
    trainer = make_trainer(ModelPruning("l1_unstructured"), EMAWeightAveraging(), max_epochs=2)
    with pytest.raises(MisconfigurationException, match="average in another"):
        trainer.fit(BoringModel())
