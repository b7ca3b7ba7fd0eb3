"""Reading a setting such as `torch._inductor.config.debug`, which compilers do for every node."""

from fastfx.torch.upstream.part import Part, Patch


def _apply(patch: Patch) -> None:
    from torch.utils._config_module import ConfigModule

    from fastfx.torch.dropin.config import reads

    patch.attribute(ConfigModule, "__getattribute__", reads.get_attribute)


_STEPS = ["__getattr__", "_warn_if_deprecated", "_get_alias_val", "_get_alias_module_and_name"]
PARTS = [
    Part(
        "config",
        {"torch.utils._config_module": [f"ConfigModule.{step}" for step in _STEPS]},
        _apply,
    )
]
