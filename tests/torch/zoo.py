"""Small, seeded versions of real architectures from transformers and timm."""

import pytest
import torch
from torch import nn

_TEXT = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_ENCODER = {**_TEXT, "intermediate_size": 16}
_DECODER = {**_ENCODER, "num_key_value_heads": 1, "use_cache": False, "pad_token_id": 0}
_PATCHES = {**_ENCODER, "image_size": 32, "patch_size": 8}
_STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}

TEXT = {
    **dict.fromkeys(["bert", "roberta", "mpnet", "deberta-v2"], _ENCODER),
    **{name: {**_ENCODER, "embedding_size": 8} for name in ("albert", "electra")},
    **dict.fromkeys(["llama", "mistral", "qwen2", "phi", "gpt_neox"], _DECODER),
    "gemma": {**_DECODER, "head_dim": 8},
    "distilbert": {**_TEXT, "hidden_dim": 16},
    "gpt2": {**_TEXT, "bos_token_id": 0, "eos_token_id": 0, "use_cache": False},
}
IMAGES = {
    **dict.fromkeys(["vit", "dinov2", "clip_vision_model"], _PATCHES),
    "resnet": {**_STAGES, "embedding_size": 8},
    "regnet": {**_STAGES, "embedding_size": 8, "groups_width": 8},
    "convnext": {**_STAGES, "num_stages": 2},
    "mobilenet_v1": {"depth_multiplier": 0.1},
    "swin": {"image_size": 32, "embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 4},
}
TIMM = ["test_resnet", "test_efficientnet", "test_convnext", "test_nfnet", "test_byobnet"]
NAMES = [*TEXT, *IMAGES, *TIMM]


class Hidden(nn.Module):
    """A model from transformers that returns one tensor."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x)[0]


def architecture(name):
    """Return a model in eval mode, and an input with a batch of two."""
    torch.manual_seed(0)
    x = torch.arange(2, 14).reshape(2, 6) if name in TEXT else torch.randn(2, 3, 32, 32)
    if name in TIMM:
        return pytest.importorskip("timm").create_model(name).eval(), x
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(name, **(TEXT | IMAGES)[name])
    # With fused attention, PyTorch cannot decompose GPT-2 for a dynamic batch.
    options = {"attn_implementation": "eager"} if name == "gpt2" else {}
    return Hidden(transformers.AutoModel.from_config(config, **options)).eval(), x
