import pytest
import torch


# Of the session, so that it comes before any server is started.
@pytest.fixture(scope="session", autouse=True)
def _need_a_gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
