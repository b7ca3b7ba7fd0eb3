"""Fake tensors, through which export and compile run every operator several times."""

from fastfx.torch.upstream.part import Part, Patch

FAKE_TENSOR = "torch._subclasses.fake_tensor"


def _apply(patch: Patch) -> None:
    from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, extract_tensor_metadata

    from fastfx.torch.dropin.fake import cache, handlers, keys, outputs, tensors

    handlers.set_verifying(patch.verify)
    patch.method(FakeTensorMode, "__torch_dispatch__", cache.torch_dispatch)
    if not patch.verify:  # Verification needs PyTorch's own to compare with.
        patch.method(FakeTensor, "__new__", tensors.new)
        patch.method(FakeTensorMode, "_cache_key", keys.cache_key)
        patch.method(FakeTensorMode, "_get_output_tensor_from_cache_entry", outputs.output_tensor)
        patch.function(extract_tensor_metadata, keys.extract_tensor_metadata)


def _apply_to_conversion(patch: Patch) -> None:
    from torch._subclasses.fake_tensor import FakeTensorConverter

    from fastfx.torch.dropin.fake import conversion

    patch.method(FakeTensorConverter, "from_real_tensor", conversion.from_real_tensor)


PARTS = [
    Part(
        "fake tensors",
        {
            FAKE_TENSOR: [
                "FakeTensor.__new__",
                "FakeTensor.__init__",
                "FakeTensor.device",
                "FakeTensor.fake_device",
                "FakeTensor._normalize_fake_device",
                "SymNumberMemoDescriptor",
                "FakeTensorMode.__torch_dispatch__",
                "FakeTensorMode.dispatch",
                "FakeTensorMode.is_our_fake",
                "FakeTensorMode._cached_dispatch_impl",
                "FakeTensorMode._cache_key",
                "FakeTensorMode._prep_args_for_hash",
                "FakeTensorMode._output_from_cache_entry",
                "FakeTensorMode._get_output_tensor_from_cache_entry",
                "FakeTensorMode._dispatch_impl",
                "TensorMetadata",
                "extract_tensor_metadata",
                "in_kernel_invocation_manager",
                "track_fake_tensor_for_export",
                "_device_handler",
                "_DispatchCacheKey",
                "_DispatchCacheEntryOutputInfo",
            ],
            "torch._subclasses._fake_tensor_utils": ["_CacheKeyState", "_SymIntOutputStub"],
            "torch.fx.experimental.proxy_tensor": ["get_proxy_mode"],
            "torch._library.simple_registry": ["find_torch_dispatch_rule"],
            "torch._ops": ["_ModeStackStateForPreDispatch"],
            "torch._compile": ["_disable_dynamo"],
            "torch._dynamo.eval_frame": ["DisableContext.__call__", "_callback_from_stance"],
        },
        _apply,
        wrappable=[f"{FAKE_TENSOR}:FakeTensorMode.__torch_dispatch__"],
    ),
    Part(
        "fake weights",
        {
            FAKE_TENSOR: ["FakeTensorConverter.from_real_tensor"],
            "torch._subclasses.meta_utils": [
                "MetaConverter.__call__",
                "MetaConverter.meta_tensor",
                "MetaConverter.set_storage_memo",
                "MetaConverter.set_tensor_memo",
                "MetaTensorDescriber.describe_tensor",
                "MetaTensorDescriber.describe_storage",
            ],
        },
        _apply_to_conversion,
        needs=["fake tensors"],
    ),
]
