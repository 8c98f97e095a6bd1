import pytest

from tests.callbacks.backbone import BOTH, OURS
from tests.kit import numbers, stream
from truestep.callbacks import BasePredictionWriter
from truestep.utilities.exceptions import InvalidArgument

DATA = {
    "one": lambda: numbers(range(5), 2),
    "two": lambda: [numbers(range(3), 2), numbers(range(4), 3, sampler=[3, 0, 2, 1])],
    "stream": lambda: stream(2),
}


def written(kit, interval, data, **options):
    calls = []

    class Writer(kit.callbacks.BasePredictionWriter):
        def write_on_batch_end(self, trainer, pl_module, *arguments):
            calls.append(repr(arguments))

        write_on_epoch_end = write_on_batch_end

    model = kit.Tally()
    model.w.data.fill_(2)
    return calls, repr(kit.make_trainer(Writer(interval)).predict(model, data, **options))


@pytest.mark.parametrize("interval", ["batch", "epoch", "batch_and_epoch"])
@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("keep", [True, False])
def test_what_is_written_is_lightnings(interval, data, keep):
    ours, theirs = (written(kit, interval, DATA[data](), return_predictions=keep) for kit in BOTH)
    assert ours == theirs
    assert ours[0]


def test_indices_are_those_of_the_batch_though_workers_read_ahead():
    calls, _ = written(OURS, "batch", numbers(range(4), 2, sampler=[3, 0, 2, 1], num_workers=1))
    assert calls == [
        "(tensor([6., 0.]), [3, 0], tensor([3., 0.]), 0, 0)",
        "(tensor([4., 2.]), [2, 1], tensor([2., 1.]), 1, 0)",
    ]


def test_an_unknown_interval_is_refused():
    with pytest.raises(InvalidArgument, match="batch_and_epoch"):
        BasePredictionWriter("step")
