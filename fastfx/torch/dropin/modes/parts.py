"""The modes that stand between a traced operator and its fake tensors."""

from fastfx.torch.upstream.part import Part, Patch

PROXY_TENSOR = "torch.fx.experimental.proxy_tensor"
FUNCTIONAL_TENSOR = "torch._subclasses.functional_tensor"


def _apply_to_proxy_mode(patch: Patch) -> None:
    from torch._ops import OpOverload
    from torch.fx.experimental import proxy_tensor
    from torch.fx.passes import shape_prop

    from fastfx.torch.dropin.modes import inputs, nodes, predispatch, proxy, results

    patch.function(shape_prop._extract_tensor_metadata, results.extract_tensor_metadata)
    patch.function(proxy_tensor.track_tensor_tree, inputs.track_tensor_tree)
    patch.method(proxy_tensor.ProxyTorchDispatchMode, "__torch_dispatch__", proxy.torch_dispatch)
    patch.method(proxy_tensor.PythonKeyTracer, "create_node", nodes.create_node)
    patch.method(proxy_tensor._ModuleStackTracer, "create_node", nodes.create_node_in_module)
    patch.method(OpOverload, "_get_dispatch", predispatch.get_dispatch)


def _apply_to_functional_mode(patch: Patch) -> None:
    from torch._subclasses.functional_tensor import FunctionalTensorMode

    from fastfx.torch.dropin.modes import functional

    patch.method(FunctionalTensorMode, "__torch_dispatch__", functional.torch_dispatch)


def _apply_to_export_modes(patch: Patch) -> None:
    from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler
    from torch.fx.experimental.proxy_tensor import TorchFunctionMetadataMode

    from fastfx.torch.dropin.modes import functions

    functions.configure(_NonStrictTorchFunctionHandler)
    patch.on_undo(lambda: functions.configure(None))
    patch.function(TorchFunctionMetadataMode.__torch_function__, functions.note_call, traced=True)
    patch.method(
        _NonStrictTorchFunctionHandler,
        "_override",
        functions.override,
        compare_by=lambda call: (call[0].__name__, len(call[1]), len(call[2])),
    )


def _apply_to_unbacked_symbols(patch: Patch) -> None:
    from torch.fx.experimental import symbolic_shapes

    from fastfx.torch.dropin.modes import unbacked

    patch.function(symbolic_shapes._free_unbacked_symbols_with_path, unbacked.find_pending_symbols)
    patch.method(symbolic_shapes.PropagateUnbackedSymInts, "run_node", unbacked.run_node)


def _apply_to_tables(patch: Patch) -> None:
    from torch._export import utils
    from torch._ops import OperatorBase

    from fastfx.torch.dropin.modes import tables

    patch.function(utils._collect_all_valid_cia_ops, tables.preservable_operators, compare_by=set)
    patch.method(OperatorBase, "py_impl", tables.py_impl)


PARTS = [
    Part(
        "proxy mode",
        {
            PROXY_TENSOR: [
                "ProxyTorchDispatchMode.__torch_dispatch__",
                "PythonKeyTracer.create_node",
                "_ModuleStackTracer.create_node",
                "TorchFunctionMetadataMode.__torch_function__",
                "PreDispatchTorchFunctionMode.__torch_function__",
                "proxy_call",
                "set_original_aten_op",
                "maybe_handle_decomp",
                "has_proxy_slot",
                "get_proxy_slot",
                "set_proxy_slot",
                "fetch_object_proxy",
                "track_tensor_tree",
                "track_tensor",
                "set_meta",
                "extract_val",
                "snapshot_fake",
                "thunkify",
                "HANDLED_TYPES",
                "_enable_thunkify",
                "_fetch_proxies_and_all_constant_flag",
                "_maybe_record_pointwise_barrier",
                "_set_unbacked_bindings",
                "_should_save_eager_input_vals",
            ],
            "torch._subclasses.fake_impls": ["fast_detach"],
            "torch.fx.passes.shape_prop": ["_extract_tensor_metadata", "TensorMetadata"],
            "torch.fx.traceback": ["has_preserved_node_meta"],
            "torch.utils.weak": ["WeakIdKeyDictionary.get", "WeakIdKeyDictionary.__setitem__"],
            "torch._library.utils": ["handle_dispatch_mode", "get_layout_constraint_tag"],
            "torch._ops": [
                "OpOverload._get_dispatch",
                "OpOverload.decompose",
                "_ModeStackStateForPreDispatch",
                "_pop_mode_from_pre_dispatch",
                "_set_mode_pre_dispatch",
                "unset_mode_pre_dispatch",
            ],
        },
        _apply_to_proxy_mode,
        needs=["fake tensors", "make_fx"],
        wrappable=[f"{PROXY_TENSOR}:ProxyTorchDispatchMode.__torch_dispatch__"],
    ),
    Part(
        "functional mode",
        {
            FUNCTIONAL_TENSOR: [
                "FunctionalTensor.__new__",
                "FunctionalTensorMode.__torch_dispatch__",
                "FunctionalTensorMode._can_decompose",
                "FunctionalTensorMode._sync_view_replay_annotations",
                "_can_decompose_fast",
                "_has_unrecognized_tensor_types",
                "_assert_functionalize_not_active",
            ],
            "torch._higher_order_ops.auto_functionalize": ["can_auto_functionalize"],
            "torch._higher_order_ops.effects": ["has_effects", "_get_effect"],
            "torch.utils._python_dispatch": ["return_and_correct_aliasing"],
            "torch.fx.traceback": ["set_current_replay_node"],
            "torch._utils": ["_functionalize_sync"],
        },
        _apply_to_functional_mode,
        needs=["proxy mode"],
        wrappable=[f"{FUNCTIONAL_TENSOR}:FunctionalTensorMode.__torch_dispatch__"],
    ),
    Part(
        "export modes",
        {"torch._export.non_strict_utils": ["_NonStrictTorchFunctionHandler"]},
        _apply_to_export_modes,
        needs=["proxy mode", "dynamo inlining"],
    ),
    Part(
        "unbacked symbols",
        {
            "torch.fx.experimental.symbolic_shapes": [
                "PropagateUnbackedSymInts.run_node",
                "rebind_unbacked",
                "resolve_unbacked_bindings",
                "_free_unbacked_symbols_with_path",
            ],
            "torch._guards": ["detect_fake_mode"],
        },
        _apply_to_unbacked_symbols,
        needs=["proxy mode"],
    ),
    Part(
        "decomposition tables",
        {
            "torch._export.utils": [
                "_collect_all_valid_cia_ops",
                "_collect_all_valid_cia_ops_for_namespace",
            ],
            "torch._ops": ["OperatorBase.py_impl"],
        },
        _apply_to_tables,
    ),
]
