import pytest
import torch


@pytest.fixture
def threads(request):
    """Run with one thread, or with as many as an indirect parameter says."""
    usual = torch.get_num_threads()
    torch.set_num_threads(getattr(request, "param", 1))
    yield
    torch.set_num_threads(usual)
