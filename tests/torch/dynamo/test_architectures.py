"""Models from transformers, timm and peft fold as they are, bit for bit, at two input shapes.

A usual run takes a share of them, and FASTFX_TEST_SCALE=2 all.
"""

import os

import pytest
import torch

import fastfx
from tests.torch import zoo
from tests.torch.helpers import assert_same, operators_run

USUAL = ["bert", "gpt2", "deberta-v2", "test_nfnet"]
WITH_CONSTANTS = [*USUAL, "llama", "mistral", "qwen2", "gemma", "phi", "gpt_neox", "mpnet", "swin"]
IS_LONG = int(os.environ.get("FASTFX_TEST_SCALE", "1")) > 1


@pytest.mark.parametrize("name", zoo.NAMES if IS_LONG else USUAL)
@torch.no_grad()
def test_an_architecture_at_two_shapes(name):
    model, x = zoo.architecture(name)
    model = model.model if isinstance(model, zoo.Hidden) else model
    folded = fastfx.fold_constants(model)
    for each in (x, x[:1, :5] if name in zoo.TEXT else x[:1]):
        assert_same(folded(each), model(each))
    assert folded.report.folded or name not in WITH_CONSTANTS


@pytest.mark.skipif(not IS_LONG, reason="slow")
@torch.no_grad()
def test_generation_with_a_cache_and_a_padding_mask():
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model("llama", **zoo.TEXT["llama"] | {"use_cache": True})
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    ids = torch.tensor([[0, 0, 5, 6], [3, 4, 5, 6]])
    options = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
    folded, original = (
        each.generate(ids, attention_mask=ids.ne(0).long(), **options).logits
        for each in (fastfx.fold_constants(model), model)
    )
    assert_same(folded, original)


@pytest.mark.skipif(not IS_LONG, reason="slow")
@torch.no_grad()
def test_an_adapter_folds_in_generation():
    transformers, peft = map(pytest.importorskip, ("transformers", "peft"))
    config = transformers.AutoConfig.for_model("llama", **zoo.TEXT["llama"] | {"use_cache": True})
    base, ids = transformers.AutoModelForCausalLM.from_config(config), torch.tensor([[3, 4, 5]])
    adapter = peft.LoHaConfig(target_modules=["q_proj"], init_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(base, adapter).eval()
    options = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    expected = model.generate(ids, **options).logits
    products = operators_run(model.generate, ids, **options)["mm"]
    model.base_model.model = fastfx.fold_constants(base)
    assert_same(model.generate(ids, **options).logits, expected)
    assert operators_run(model.generate, ids, **options)["mm"] == products - 2 * len(expected)


@pytest.mark.skipif(not IS_LONG, reason="slow")
@torch.no_grad()
def test_an_adapter_that_is_switched_off_and_merged():
    peft = pytest.importorskip("peft")
    base, x = torch.nn.Sequential(torch.nn.Linear(8, 8)), torch.randn(2, 8)
    config = peft.LoraConfig(r=2, target_modules=["0"], use_dora=True, init_lora_weights=False)
    model = peft.get_peft_model(base, config).eval()
    folded = fastfx.fold_constants(model)
    assert_same(folded(x), model(x))
    assert folded.report.folded
    with model.disable_adapter():
        assert_same(folded(x), model(x))
    model.merge_adapter()
    assert_same(folded(x), model(x))
