"""What Proxy and Tracer do for each node, in symbolic_trace, make_fx and Dynamo."""

from fastfx.torch.upstream.part import Part, Patch


def _apply(patch: Patch) -> None:
    from torch.fx import Proxy, Tracer
    from torch.fx.proxy import TracerBase

    from fastfx.torch.dropin.tracing import operands, tracer

    operands.learn_handlers()
    patch.method(TracerBase, "create_arg", operands.base_create_arg)
    patch.method(Tracer, "create_arg", operands.tracer_create_arg)
    patch.method(TracerBase, "create_node", tracer.create_node)
    patch.method(TracerBase, "create_proxy", tracer.create_proxy)
    patch.method(Tracer, "getattr", tracer.module_attribute)
    patch.method(Proxy, "__torch_function__", tracer.torch_function)


def _apply_to_make_fx(patch: Patch) -> None:
    from torch.fx.experimental.proxy_tensor import PythonKeyTracer

    from fastfx.torch.dropin.tracing import operands

    patch.method(PythonKeyTracer, "create_arg", operands.make_fx_create_arg)


PARTS = [
    Part(
        "tracer",
        {
            "torch.fx.proxy": [
                "TracerBase.create_arg",
                "TracerBase.create_node",
                "TracerBase.create_proxy",
                "TracerBase._filter_traceback_frames",
                "Proxy.__torch_function__",
                "_create_arg_bypass",
                "_create_arg_dict",
            ],
            "torch.fx.traceback": ["has_preserved_node_meta"],
            "torch.fx._symbolic_trace": ["Tracer.create_arg", "Tracer.getattr"],
            "torch.nn.modules.module": [
                "Module.named_parameters",
                "Module.named_buffers",
                "Module.named_modules",
                "Module._named_members",
            ],
            "torch.overrides": ["is_tensor_method_or_property", "get_overridable_functions"],
            "torch.utils._traceback": [
                "CapturedTraceback.extract",
                "CapturedTraceback.summary",
                "_extract_symbolized_tb",
            ],
        },
        _apply,
    ),
    Part(
        "make_fx",
        {"torch.fx.experimental.proxy_tensor": ["PythonKeyTracer.create_arg"]},
        _apply_to_make_fx,
        needs=["tracer"],
    ),
]
