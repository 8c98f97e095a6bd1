"""Sharded training and evaluation give what one process gives."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from tests.distributed.sharded_kit import (
    STRATEGIES,
    Block,
    Net,
    assert_same,
    dataset,
    fitted,
    loader,
    on_ranks,
    trainer_for,
    weights,
)
from truestep import Callback, Trainer
from truestep.callbacks import (
    BatchSizeFinder,
    EMAWeightAveraging,
    LearningRateFinder,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from truestep.plugins import MixedPrecision
from truestep.strategies import FSDPStrategy, ModelParallelStrategy
from truestep.tuner import Tuner
from truestep.utilities.exceptions import InvalidArgument, MisconfigurationException

each_layout = pytest.mark.parametrize("strategy", ["fsdp", "blocks", "data", "tensor"])


def units(trainer):
    return [name for name, layer in trainer.lightning_module.named_modules() if hasattr(layer, "reshard")]


@each_layout
@on_ranks(2)
def test_short_windows_and_clipping_after_a_sanity_check(strategy):
    for clipping in ("norm", "value"):
        options = {"gradient_clip_val": 0.1, "gradient_clip_algorithm": clipping, "accumulate_grad_batches": 2}
        ours, alone = (
            fitted(s, num_sanity_val_steps=3, validates=True, max_epochs=1, **options) for s in (strategy, None)
        )
        assert_same(ours, alone)
        assert_same(dict(ours.callback_metrics), dict(alone.callback_metrics))
        assert ours.lightning_module.blocks[0].up.weight.to_local().shape == (2, 4)


@on_ranks(2)
def test_each_option_of_fsdp():
    from torch.distributed.fsdp import CPUOffload, ShardingStrategy
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy, size_based_auto_wrap_policy, transformer_auto_wrap_policy

    alone, blocks = fitted(None, max_epochs=1), ["", "blocks.0", "blocks.1"]
    for policy in (
        ModuleWrapPolicy({Block}),
        functools.partial(size_based_auto_wrap_policy, min_num_params=30),
        functools.partial(transformer_auto_wrap_policy, transformer_layer_cls={Block}),
    ):
        ours = fitted(FSDPStrategy(auto_wrap_policy=policy), max_epochs=1)
        assert units(ours) == blocks
        assert_same(ours, alone)
    for options, mesh in (
        ({"sharding_strategy": ShardingStrategy.SHARD_GRAD_OP}, (2,)),
        ({"sharding_strategy": "HYBRID_SHARD"}, (1, 2)),
        ({"sharding_strategy": "HYBRID_SHARD", "device_mesh": (2, 1)}, (2, 1)),
        ({"cpu_offload": CPUOffload(True), "use_orig_params": True}, (2,)),
    ):
        ours = fitted(STRATEGIES["blocks"](**options), model=Net(seed=dist.get_rank()), max_epochs=1, validates=True)
        assert ours.lightning_module.head.weight.device_mesh.shape == mesh
        assert_same(ours, alone)


@on_ranks(2)
def test_activation_checkpointing_recomputes_and_keeps_the_keys():
    for strategy in ("root", "blocks"):
        model, calls = Net(), []
        model.blocks[0].up.register_forward_hook(lambda *_, calls=calls: calls.append(torch.is_grad_enabled()))
        ours = fitted(STRATEGIES[strategy](activation_checkpointing_policy={Block}), model=model)
        assert sum(calls) == 2 * 6
        assert_same(ours, fitted(None))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: FSDPStrategy(sharding_strategy="NO_SHARD"), "ddp"),
        (lambda: FSDPStrategy(state_dict_type="local"), "state_dict_type"),
        (lambda: FSDPStrategy(use_orig_params=False), "use_orig_params"),
        (lambda: FSDPStrategy(ignored_modules=[]), "ignored_modules"),
        (lambda: FSDPStrategy(auto_wrap_policy="Block"), "set of module classes"),
        (lambda: FSDPStrategy(mixed_precision="bf16"), "MixedPrecisionPolicy"),
        (lambda: trainer_of(FSDPStrategy(device_mesh=(2, 2))), "come to 2"),
        (lambda: trainer_of(FSDPStrategy(sharding_strategy="HYBRID_SHARD", device_mesh=(2,))), "replicas"),
        (lambda: trainer_of(ModelParallelStrategy(2, 2)), "the 2 ranks"),
        (lambda: ModelParallelStrategy("2"), "an int"),
        (lambda: trainer_of("deepspeed_stage_3"), "fsdp"),
        (lambda: trainer_of("xla_fsdp"), "XLA"),
        (lambda: Trainer(accelerator="tpu"), "XLA"),
    ],
)
def test_what_cannot_be_honoured_is_refused(make, message):
    with pytest.raises(InvalidArgument, match=message):
        make()


def trainer_of(strategy):
    return Trainer(accelerator="cpu", devices=2, strategy=strategy)


@on_ranks(2)
def test_a_module_that_leaves_parameters_unsharded_is_refused():
    from torch.distributed.fsdp import fully_shard

    class Partly(Net):
        def configure_model(self):
            for block in self.blocks[: self.hparams.seed]:
                fully_shard(block, mesh=self.device_mesh["data_parallel"])

    for seed, message in ((0, "No parameter is sharded"), (2, "covers.*head.weight")):
        with pytest.raises(MisconfigurationException, match=message):
            fitted("data", model=Partly(seed=seed))


@on_ranks(2)
def test_a_module_that_shards_its_own_root_and_freezes_a_block():
    from torch.distributed.fsdp import fully_shard

    class Own(Net):
        def configure_model(self):
            self.blocks[0].requires_grad_(False)
            for unit in (*self.blocks, self) if self.trainer.world_size > 1 else ():
                fully_shard(unit, mesh=self.device_mesh["data_parallel"])

    assert_same(*(fitted(s, model=Own(), validates=True, gradient_clip_val=0.1) for s in ("data", None)))


@on_ranks(2)
def test_evaluation_that_runs_different_units_on_each_rank_is_refused():
    class Routed(Net):
        def test_step(self, batch, batch_idx):
            self.blocks[self.global_rank](batch[0])

    with pytest.raises(MisconfigurationException, match="different orders"):
        trainer_for("blocks").test(Routed(), DataLoader(dataset(3)))


class Scaled(nn.Module):
    """Its method sets a buffer of its own, and a child's weight."""

    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(4, 4)
        self.register_buffer("scale", torch.empty(4), persistent=False)
        self.reset_parameters()

    def reset_parameters(self):
        self.scale.copy_(torch.arange(4.0))
        self.inner.weight.data.normal_()

    def forward(self, x):
        return self.inner(x) * self.scale


class Late(Net):
    """Built in `configure_model`, with a weight that two blocks share."""

    def __init__(self, device="cpu"):
        super().__init__()
        self.blocks = self.head = self.out = None
        self.where = device

    def configure_model(self):
        if self.blocks is None:
            with torch.device(self.where):
                self.blocks = nn.Sequential(Block(), Block(), Scaled(), nn.LayerNorm(4), Block())
                self.head, self.out = nn.Linear(4, 3), nn.Linear(3, 1)
            self.blocks[1].up.weight = self.blocks[0].up.weight


@pytest.mark.parametrize("device", ["cpu", "meta"])
@on_ranks(2)
def test_a_model_from_configure_model_starts_as_on_one_process(device):
    alone = fitted(None, model=Late())
    ours = fitted("folders", ModelCheckpoint("out", "first", every_n_epochs=1, save_top_k=-1), model=Late(device))
    assert units(ours) == ["", "blocks.4"]
    assert ours.lightning_module.blocks[1].up.weight is ours.lightning_module.blocks[0].up.weight
    assert_same(ours, alone)
    assert_same(fitted("folders", model=Late(device), ckpt_path="out/first.ckpt"), ours, 0)


@pytest.mark.parametrize("strategy", ["blocks", "data", "tensor"])
@on_ranks(2)
def test_an_empty_start_has_the_values_of_one_process(strategy):
    with trainer_for(strategy).init_module(empty_init=True):
        model = Net()
    assert model.head.weight.is_meta
    torch.manual_seed(0)
    assert_same(fitted(strategy, model=model), fitted(None))


@on_ranks(2)
def test_a_meta_parameter_that_nothing_sets_is_refused():
    model = Net()
    model.blocks[0].gain = nn.Parameter(torch.ones(2, device="meta"))
    with pytest.raises(MisconfigurationException, match=r"blocks.0 has \['gain'\]"):
        fitted("blocks", model=model)


@on_ranks(2)
def test_unseeded_tensor_parallel_ranks_shuffle_drop_out_and_start_alike():
    alone = fitted(None, model=Net(0.3), shuffle=True)
    assert_same(fitted("tensor", model=Net(0.3, seed=dist.get_rank()), shuffle=True), alone)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
@on_ranks(2)
def test_precisions(precision):
    options = {"precision": precision, "gradient_clip_val": 0.5}
    ours, alone = (fitted(s, model=Net(optimizer="SGD"), **options) for s in ("blocks", None))
    assert_same(ours, alone, 1e-12 if precision == "64-true" else 0.01)


@on_ranks(2)
def test_a_mixed_precision_policy_computes_in_its_dtype():
    from torch.distributed.fsdp import MixedPrecision

    model, dtypes = Net(optimizer="SGD"), set()
    model.blocks[0].up.register_forward_hook(lambda layer, inputs, output: dtypes.add(output.dtype))
    ours = fitted(STRATEGIES["blocks"](mixed_precision=MixedPrecision(torch.bfloat16, torch.float32)), model=model)
    assert dtypes == {torch.bfloat16}
    assert_same(ours, fitted(None, model=Net(optimizer="SGD")), 0.01)


@pytest.mark.parametrize("strategy", ["blocks", "tensor"])
@on_ranks(2)
def test_an_overflow_in_one_shard_drops_the_step_on_every_rank(strategy):
    class Overflows(Net):
        def on_after_backward(self):
            gradient = self.blocks[0].up.weight.grad
            if self.global_step == 1 and (self.trainer.world_size == 1 or self.global_rank == 1):
                getattr(gradient, "_local_tensor", gradient)[0, 0] = torch.inf

    def run(strategy):
        plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 64.0))
        trainer = fitted(strategy, model=Overflows(optimizer="SGD"), plugins=plugin, gradient_clip_val=0.5)
        assert plugin.scaler.get_scale() == 32
        return trainer

    assert_same(run(strategy), run(None), 2e-3)


class Measured(Net):
    def __init__(self, strategy):
        import torchmetrics

        super().__init__()
        options = {"sync_on_compute": strategy is not None}  # The one process is among the ranks too.
        self.error, self.total = torchmetrics.MeanSquaredError(**options), torchmetrics.SumMetric(**options)

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        super().test_step(batch, batch_idx)
        if dataloader_idx == 0:
            self.error.update(self(batch[0]), batch[1])
            self.total.update(batch[1])
            self.log_dict({"error": self.error, "total": self.total})


@each_layout
@on_ranks(2)
def test_evaluation_counts_each_row_once_before_and_after_training(strategy):
    def run(strategy):
        trainer, model = trainer_for(strategy, max_epochs=1), Measured(strategy)
        results = trainer.test(model, DataLoader(dataset(1)), verbose=False)
        trainer.fit(model, loader(trainer), DataLoader(dataset(1)))
        results += trainer.test(model, [DataLoader(dataset(rows), 2) for rows in (5, 1, 4)], verbose=False)
        predictions = torch.cat(trainer.predict(model, DataLoader(dataset(3))))
        return results, predictions

    (results, predictions), (expected, all_predictions) = run(strategy), run(None)
    assert results == [pytest.approx(each, abs=1e-5) for each in expected], (results, expected)
    own = all_predictions if strategy == "tensor" else all_predictions[dist.get_rank() :: 2]
    torch.testing.assert_close(predictions, own)


@on_ranks(2)
def test_a_step_gathers_while_a_rank_has_no_batch_left():
    class Gathers(Net):
        def test_step(self, batch, batch_idx):
            self.found += self.all_gather(self(batch[0])).flatten().tolist()

    model = Gathers()
    model.found = []
    trainer_for("blocks").test(model, DataLoader(dataset(3)), verbose=False)
    assert model.found == pytest.approx(Net()(dataset(3).tensors[0]).tolist()[: 3 - dist.get_rank()], abs=1e-6)


@on_ranks(2)
def test_uneven_streams_end_with_the_shortest():
    x, y = dataset(12).tensors
    rank = dist.get_rank()
    ours, alone = (trainer_for(s, accumulate_grad_batches=2, max_epochs=1) for s in ("blocks", None))
    ours.fit(Net(), ((x[i + rank : i + rank + 1], y[i + rank : i + rank + 1]) for i in range(0, 6 + 4 * rank, 2)))
    alone.fit(Net(), ((x[i : i + 2], y[i : i + 2]) for i in range(0, 6, 2)))
    assert_same(ours, alone)


@each_layout
@on_ranks(2)
def test_a_batch_that_one_rank_skips_is_skipped_by_all(strategy):
    class Skips(Net):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            return None if batch_idx == self.current_epoch + 1 and self.global_rank == 0 else loss

    assert_same(*(fitted(s, model=Skips(), accumulate_grad_batches=2) for s in (strategy, None)))


@on_ranks(2)
def test_skipping_the_forward_pass_of_sharded_layers_is_refused():
    class Skips(Net):
        def training_step(self, batch, batch_idx):
            return None if batch_idx == 1 else self.loss(batch)

    assert_same(fitted("fsdp", model=Skips()), fitted(None, model=Skips()))
    with pytest.raises(MisconfigurationException, match="after the forward pass"):
        fitted("blocks", model=Skips())


@on_ranks(2)
def test_ranks_that_use_different_parameters():
    class Routed(Net):
        def training_step(self, batch, batch_idx):
            routes = range(2) if self.trainer.world_size == 1 else [self.global_rank]
            return sum(self.blocks[i](batch[0][i % len(routes) :: len(routes)]).square().mean() for i in routes) / len(
                routes
            )

    assert_same(*(fitted(s, model=Routed(optimizer="SGD")) for s in ("fsdp", None)))


class Adversaries(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        first, second = self.optimizers()
        hidden = self.blocks(batch[0])
        self.manual_backward(self.out(self.head(hidden.detach())).square().mean())
        second.step()
        self.zero_grad()
        with self.toggled_optimizer(first):
            self.manual_backward(-self.out(self.head(hidden)).mean())
            self.clip_gradients(first, 0.1, "norm")
            first.step()
            first.zero_grad()

    def configure_optimizers(self):
        critic = [*self.head.parameters(), *self.out.parameters()]
        return [torch.optim.SGD(parameters, lr=0.1) for parameters in (self.blocks.parameters(), critic)]


@each_layout
@on_ranks(2)
def test_manual_optimization_with_two_updates_a_step(strategy):
    assert_same(fitted(strategy, model=Adversaries()), fitted(None, model=Adversaries()))


@on_ranks(2)
def test_a_bare_backward_that_would_train_nothing_is_refused():
    class Bare(Adversaries):
        def manual_backward(self, loss):
            loss.backward()

    with pytest.raises(MisconfigurationException, match="manual_backward"):
        fitted("fsdp", model=Bare())


@on_ranks(2)
def test_hooks_and_the_summary_may_run_the_model():
    class Probe(Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            with torch.no_grad():
                module(torch.ones(1, 4))

    model = Net()
    model.example_input_array = torch.ones(1, 4)
    assert_same(fitted("blocks", Probe(), model=model, enable_model_summary=True), fitted(None))


@pytest.mark.parametrize(
    ("strategy", "kind"), [("fsdp", "ema"), ("folders", "ema"), ("fsdp", "swa"), ("tensor", "swa")]
)
@on_ranks(2)
def test_averaging_matches_one_process_and_resumes_exactly(strategy, kind):
    def run(strategy, *callbacks, **options):
        average = EMAWeightAveraging(decay=0.7) if kind == "ema" else StochasticWeightAveraging(0.01, 1, 2)
        return fitted(strategy, average, *callbacks, max_epochs=3, validates=kind == "ema", **options)

    ours, alone = run(strategy, ModelCheckpoint("out", "{step}", every_n_train_steps=6, save_top_k=-1)), run(None)
    assert_same(ours, alone)
    assert_same(dict(ours.callback_metrics), dict(alone.callback_metrics))
    assert_same(run(strategy, ckpt_path="out/step=6.ckpt"), ours, 0)
    assert_same(run("blocks" if strategy == "tensor" else "tensor", ckpt_path="out/step=6.ckpt"), alone)


@on_ranks(2)
def test_swa_measures_batch_norm_on_the_average():
    model = Net()
    model.blocks.append(nn.BatchNorm1d(4))
    found = weights(fitted("blocks", StochasticWeightAveraging(swa_epoch_start=1), model=model))
    plain = Net()
    plain.load_state_dict(found, strict=False)
    torch.testing.assert_close(found["blocks.2.running_mean"], plain.blocks(dataset(12).tensors[0]).mean(0))


@on_ranks(2)
def test_a_search_is_refused_before_the_model_is_touched():
    model, trainer = Net(), trainer_for("fsdp")
    model.lr = model.batch_size = 1
    for search in (
        lambda: Tuner(trainer).lr_find(model, loader(trainer)),
        lambda: fitted("fsdp", LearningRateFinder(), model=model),
        lambda: fitted("fsdp", BatchSizeFinder(), model=model),
    ):
        with pytest.raises(MisconfigurationException, match="search cannot run on a sharded model"):
            search()
        assert type(model) is Net and type(model.head.weight) is nn.Parameter


@on_ranks(4)
def test_two_by_two():
    def run(strategy, *callbacks, **options):
        average = EMAWeightAveraging(decay=0.5)
        return fitted(strategy, average, *callbacks, gradient_clip_val=0.1, accumulate_grad_batches=2, **options)

    saver, alone = ModelCheckpoint("out", "{epoch}", save_top_k=-1), run(None)
    ours = run("tensor", saver, num_sanity_val_steps=3, validates=True)
    assert ours.strategy.device_mesh.shape == (2, 2)
    assert_same(ours, alone)
    assert_same(run("tensor", ckpt_path="out/epoch=0.ckpt"), ours, 0)
    assert_same(run(None, ckpt_path="out/epoch=0.ckpt"), alone)
    hybrid = STRATEGIES["blocks"](device_mesh=(2, 2))
    assert_same(run(hybrid, ckpt_path="out/epoch=0.ckpt"), alone)

    results = [trainer_for(s).test(Measured(s), DataLoader(dataset(3)), verbose=False)[0] for s in ("tensor", None)]
    assert results[0] == pytest.approx(results[1], abs=1e-5)
    with trainer_for("tensor").init_module(empty_init=True):
        empty = Net()
    torch.manual_seed(0)
    assert_same(run("tensor", model=empty), alone)
    assert_same(run("tensor", model=Net(seed=dist.get_rank() % 2)), alone)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "size",
    [pytest.param(n, marks=pytest.mark.skipif(torch.cuda.device_count() < n, reason="needs CUDA")) for n in (1, 2)],
)
def test_on_cuda(size):
    on_ranks(size, "nccl")(cuda_scenarios.__wrapped__)()


@on_ranks(2, "nccl")
def cuda_scenarios():
    options = {"accelerator": "cuda", "gradient_clip_val": 0.1, "accumulate_grad_batches": 2, "validates": True}
    alone = fitted(None, **options | {"accelerator": "cpu"})
    layouts = [STRATEGIES[name] for name in ("root", "folders", "tensor")[: 1 + dist.get_world_size()]]
    for index, make in enumerate([*layouts, functools.partial(STRATEGIES["blocks"], cpu_offload=True)]):
        ours = fitted(make(), ModelCheckpoint(str(index), "{epoch}", save_top_k=-1), **options)
        assert_same(ours, alone, 1e-4)
        assert_same(fitted(make(), ckpt_path=f"{index}/epoch=0.ckpt", **options), ours, 0)
    assert_same(fitted("blocks", precision="16-mixed", **options), alone, 0.2)


def test_lightning_has_no_fsdp_on_the_cpu():
    import lightning.pytorch as lightning

    with pytest.raises(Exception, match="GPU"):
        lightning.Trainer(accelerator="cpu", devices=2, strategy="fsdp")
    assert trainer_of("fsdp").world_size == 2
