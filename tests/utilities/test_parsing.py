import copy
import inspect
from types import SimpleNamespace

import pytest
from lightning.pytorch.utilities import parsing as lightning_parsing

from truestep.utilities import parsing


def test_attribute_dict():
    values = parsing.AttributeDict(long_name="x")
    values.a = 1
    assert copy.deepcopy(values).a == values["a"] == 1
    assert not hasattr(values, "b")
    assert repr(values) == repr(lightning_parsing.AttributeDict(values))


def test_is_picklable():
    assert parsing.is_picklable([1])
    assert not parsing.is_picklable(lambda: 1)


def test_get_init_args():
    class Built:
        def __init__(self, a, *rest, b=2, **more):
            self.arguments = parsing.get_init_args(inspect.currentframe())

    assert Built(1, 9, c=3).arguments == {"a": 1, "b": 2, "c": 3}
    assert parsing.get_init_args(inspect.currentframe()) == {}


@pytest.mark.parametrize("library", [parsing, lightning_parsing])
def test_attributes_are_found_wherever_they_are_kept(library):
    data = SimpleNamespace(hparams={"a": 2}, c=4)
    model = SimpleNamespace(hparams={"a": 1, "b": 1}, b=9, _trainer=SimpleNamespace(datamodule=data))
    model.trainer = model._trainer
    assert [library.lightning_getattr(model, name) for name in "abc"] == [2, 1, 4]
    for name in "abc":
        library.lightning_setattr(model, name, 7)
    assert (model.hparams, model.b, data.hparams, data.c) == ({"a": 7, "b": 7}, 7, {"a": 7}, 7)
    assert not library.lightning_hasattr(model, "z")
    with pytest.raises(AttributeError, match="z"):
        library.lightning_setattr(model, "z", 1)
