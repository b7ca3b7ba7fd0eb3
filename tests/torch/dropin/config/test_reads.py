"""Reading PyTorch's settings, off against on."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch._functorch.config
import torch._inductor.config

REPLACED = ["torch.utils._config_module:ConfigModule.__getattr__"]
MODULES = [torch._dynamo.config, torch._inductor.config, torch._functorch.config]


def test_every_setting_reads_alike(off_and_on):
    def read():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return [getattr(module, name) for module in MODULES for name in module._config]

    stock, fast = off_and_on(read)
    assert stock == fast


def test_changes_are_seen_by_the_thread_that_made_them(switch):
    config = torch._inductor.config
    with config.patch(debug=True), ThreadPoolExecutor(1) as pool:
        assert config.debug is True
        assert pool.submit(lambda: config.debug).result() is False
    assert config.debug is False
    with pytest.raises(AttributeError, match="does not exist"):
        _ = config.no_such_setting


def test_dynamo_guards_on_a_setting_that_it_read(switch):
    compiled = torch.compile(
        lambda x: x + torch._inductor.config.debug, backend="eager", fullgraph=True
    )
    assert compiled(torch.zeros(1)).item() == 0
    with torch._inductor.config.patch(debug=True):
        assert compiled(torch.zeros(1)).item() == 1
