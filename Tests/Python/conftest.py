import importlib.util

import pytest


@pytest.fixture(scope="session")
def torch():
    """PyTorch on the pool."""
    if importlib.util.find_spec("torch") is None:
        pytest.skip("this test needs PyTorch and a GPU")
    import torch

    import mila_compute

    if not torch.cuda.is_available():
        pytest.skip("this test needs a GPU, and there is none")
    mila_compute.use_in_pytorch()
    torch.cuda.init()
    return torch


@pytest.fixture(scope="session")
def cupy(torch):
    return pytest.importorskip("cupy", reason="this test needs CuPy")
