import pytest
from torch.utils.data import DataLoader


@pytest.fixture(autouse=True)
def workers_released(monkeypatch):
    """Drop the iterators that loaders keep. Left to the garbage collector, each worker takes five seconds to end."""
    loaders, check = [], DataLoader.check_worker_number_rationality

    def note(loader):  # Every kind of DataLoader calls this, including those that skip its `__init__`.
        loaders.append(loader)
        check(loader)

    monkeypatch.setattr(DataLoader, "check_worker_number_rationality", note)
    yield
    for loader in loaders:
        loader._iterator = None
