import pytest
import torch


@pytest.fixture(autouse=True)
def _seeded():
    """Or a test's weights and inputs would depend on the process, and on the tests before it."""
    torch.manual_seed(0)
