import io

import fsspec
import lightning.pytorch as lightning
import onnxruntime
import pytest
import torch

import truestep
from truestep.demos import BoringModel
from truestep.utilities.exceptions import InvalidArgument

X = torch.arange(12.0).reshape(3, 4)


def make(library=truestep):
    class Model(library.LightningModule):
        def __init__(self, width=2):
            super().__init__()
            self.save_hyperparameters()
            self.net = torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.BatchNorm1d(width), torch.nn.Dropout())
            self.net[1].eval()

        def forward(self, x):
            return self.net(x)

    return Model()


class TwoInputs(truestep.LightningModule):
    def forward(self, a, b):
        return a - 2 * b


class OneDict(truestep.LightningModule):
    def forward(self, batch):
        return batch["a"] - 2 * batch["b"]


def run_onnx(source, *inputs):
    session = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
    feed = {given.name: value.numpy() for given, value in zip(session.get_inputs(), inputs, strict=True)}
    return torch.from_numpy(session.run(None, feed)[0])


def modes(model):
    return [child.training for child in model.modules()]


@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_gives_the_eval_output_and_leaves_the_modes(dynamo, tmp_path):
    model, buffer = make(), io.BytesIO()
    before, model.example_input_array = modes(model), X
    model.to_onnx(tmp_path / "new" / "model.onnx", dynamo=dynamo)
    model.to_onnx(buffer, X, dynamo=dynamo)
    assert modes(model) == before
    for source in ("new/model.onnx", buffer.getvalue()):
        torch.testing.assert_close(run_onnx(source, X + 1), model.eval()(X + 1))


def test_lightning_exports_a_training_module_with_its_dropout():
    for library, has_dropout in ((truestep, False), (lightning, True)):
        graph = make(library).to_onnx(input_sample=X, dynamo=True).model.graph
        assert any(node.op_type == "Dropout" for node in graph) == has_dropout


@pytest.mark.parametrize(
    ("kind", "example"), [(TwoInputs, (X, X + 1)), (TwoInputs, {"a": X, "b": X + 1}), (OneDict, {"a": X, "b": X + 1})]
)
def test_examples_of_each_form(kind, example):
    kind().to_onnx("model.onnx", example)
    torch.testing.assert_close(run_onnx("model.onnx", X, 3 * X), -5 * X)
    traced = kind().to_torchscript(method="trace", example_inputs=example)
    torch.testing.assert_close(traced({"a": X, "b": 3 * X}) if kind is OneDict else traced(X, 3 * X), -5 * X)


@pytest.mark.parametrize("path", ["new/model.pt", "memory://exports/model.pt"])
@pytest.mark.parametrize("method", ["script", "trace"])
def test_torchscript_gives_the_eval_output(method, path):
    model = make()
    compiled = model.to_torchscript(path, method, X)
    with fsspec.open(path) as file:
        loaded = torch.jit.load(file)
    for each in (compiled, loaded):
        torch.testing.assert_close(each(X + 1), model.eval()(X + 1))


def test_torchscript_leaves_a_frozen_layer_frozen():
    ours, theirs = make(), make(lightning)
    for model in (ours, theirs):
        model.to_torchscript()
    assert ours.training and not ours.net[1].training
    assert theirs.net[1].training


@pytest.mark.parametrize("fitted", [False, True])
def test_torchs_own_functions_take_a_module(fitted):
    model, x = BoringModel(), torch.ones(2, 32)
    if fitted:
        truestep.Trainer(fast_dev_run=True, enable_progress_bar=False).fit(model)
    for whole in (model, torch.nn.Sequential(model)):
        for compiled in (torch.jit.script(whole), torch.jit.trace(whole, x)):
            torch.testing.assert_close(compiled(x), model(x))


def test_the_example_passes_through_the_transfer_hooks():
    model = make().eval()
    model.on_before_batch_transfer = lambda batch, index: batch["x"]
    torch.testing.assert_close(model.to_torchscript(method="trace", example_inputs={"x": X})(X), model(X))


@pytest.mark.parametrize(
    ("export", "message"),
    [
        (lambda model: model.to_onnx("model.onnx"), "pass `input_sample`"),
        (lambda model: model.to_onnx("memory://model.onnx", X), "local path"),
        (lambda model: model.to_torchscript(method="trace"), "pass `example_inputs`"),
        (lambda model: model.to_torchscript(method="compile"), "'compile'"),
    ],
)
def test_bad_arguments(export, message):
    with pytest.raises(InvalidArgument, match=message):
        export(make())


def test_tensorrt_is_refused_by_name():
    with pytest.raises(NotImplementedError, match="to_onnx"):
        truestep.LightningModule().to_tensorrt()
