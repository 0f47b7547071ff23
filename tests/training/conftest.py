from itertools import count
from types import SimpleNamespace

import pytest
import torch

from lfm2_diffusion.training import operations, schedule
from tests import causal_checkpoints


@pytest.fixture(scope="module", autouse=True)
def same_on_every_machine():
    """One thread, float32, and a clock that moves a fiftieth of a second each time that it is read."""
    threads, ticks = torch.get_num_threads(), count()
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(schedule, "time", SimpleNamespace(monotonic=lambda: next(ticks) / 50))
        patch.setattr(operations.torch.cpu, "get_capabilities", dict)
        yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module", params=causal_checkpoints.TYPES)
def base(request, tmp_path_factory):
    causal_checkpoints.write(folder := tmp_path_factory.mktemp("base") / request.param, request.param)
    return folder


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    causal_checkpoints.write(folder := tmp_path_factory.mktemp("base") / "llama", "llama")
    return folder
