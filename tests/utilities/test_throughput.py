import pytest
import torch
from lightning.fabric.utilities import throughput as theirs

from truestep.utilities import measure_flops
from truestep.utilities.throughput import Throughput, get_available_flops

READINGS = [(1, 1, 2, 10, 7), (3, 2, 5, 30, 11), (8, 4, 11, 70, 13), (11, 7, 17, 90, 29)]
NAMES = ("time", "batches", "samples", "lengths", "flops")


@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.parametrize("given", [3, 4, 5])
@pytest.mark.parametrize("available", [None, 1000])
def test_rates_are_lightnings(world_size, given, available):
    meters = [kind(available, world_size, 3, "|") for kind in (Throughput, theirs.Throughput)]
    for reading in READINGS:
        for meter in meters:
            meter.update(**dict(zip(NAMES[:given], reading, strict=False)))
        assert meters[0].compute() == pytest.approx(meters[1].compute(), rel=1e-12)
    assert meters[0].compute()["device|samples_per_sec"] == 12 / 8


@pytest.mark.parametrize(
    "reading", [(1, 2, 3, 11), (2, 1, 3, 11), (2, 4, 3, 11), (2, 2, 12, 11), (2, 2, 3, 10), (2, 2, 3, None)]
)
def test_totals_must_grow_and_fit_together(reading):
    meter = Throughput()
    meter.update(time=1, batches=1, samples=2, lengths=10)
    with pytest.raises(ValueError, match="received"):
        meter.update(**dict(zip(NAMES, reading, strict=False)))
    meter.reset()
    with pytest.raises(IndexError, match="update"):
        meter.compute()


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(("loss", "expected"), [(None, 2 * 2 * 4 * 3), (torch.sum, 2 * 2 * 2 * 4 * 3)])
def test_flops_are_lightnings_and_leave_no_gradient(device, loss, expected):
    model, batch = torch.nn.Linear(4, 3, device=device), torch.ones(2, 4, device=device)
    assert measure_flops(model, lambda: model(batch), loss) == expected
    assert model.weight.grad is None
    assert theirs.measure_flops(model, lambda: model(batch), loss) == expected
    assert (model.weight.grad is None) == (loss is None)


@pytest.mark.parametrize(
    "name",
    ["NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA A100-SXM4-80GB", "NVIDIA L4", "Tesla T4"],
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_peaks_agree_with_lightnings(name, dtype, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (8, 0))
    device = torch.device("cuda")
    assert get_available_flops(device, dtype) == pytest.approx(theirs.get_available_flops(device, dtype), rel=0.01)


def test_an_l40s_is_not_taken_for_an_l4(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA L40S")
    peaks = [find(torch.device("cuda"), torch.float16) for find in (get_available_flops, theirs.get_available_flops)]
    assert peaks == [362e12, 121e12]


def test_an_unknown_device_has_no_peak(monkeypatch):
    assert get_available_flops(torch.device("cpu"), torch.float32) is None
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA RTX A1000")
    with pytest.warns(UserWarning, match="available_flops"):
        assert get_available_flops(torch.device("cuda"), torch.float16) is None
