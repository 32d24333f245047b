"""Models that are no plain transformers, each with a call. `tiny=False` gives the real widths."""

import importlib.util

import pytest
import torch
from tests.planner import families


def unet(tiny):
    """Stable Diffusion 1.5's."""
    import diffusers

    width, side = (8, 16) if tiny else (768, 64)
    small = {"block_out_channels": (8, 16, 16, 16), "norm_num_groups": 4, "layers_per_block": 1}
    options = {**small, "attention_head_dim": 2} if tiny else {}
    model = diffusers.UNet2DConditionModel(cross_attention_dim=width, **options)
    return model, (torch.randn(2, 4, side, side), torch.tensor([3, 7]), torch.randn(2, 77, width))


def dit(tiny):
    """DiT-XL/2."""
    import diffusers

    small = {"num_attention_heads": 4, "attention_head_dim": 4, "num_layers": 3, "sample_size": 8}
    model = diffusers.DiTTransformer2DModel(**small | {"num_embeds_ada_norm": 10} if tiny else {})
    side = model.config.sample_size
    return model, (torch.randn(2, 4, side, side), torch.tensor([3, 7]), torch.tensor([1, 2]))


def _vision(name, tiny, **small):
    import transformers

    config = transformers.AutoConfig.for_model(
        name, num_labels=10 if tiny else 1000, **small if tiny else {}
    )
    side = 32 if tiny else 224
    return families.task_of(name).from_config(config), (torch.randn(2, 3, side, side),)


def resnet(tiny):
    """ResNet-50."""
    return _vision("resnet", tiny, embedding_size=8, hidden_sizes=[16, 32], depths=[2, 3])


def convnext(tiny):
    """ConvNeXt-T."""
    return _vision("convnext", tiny, hidden_sizes=[8, 16], depths=[2, 3], num_stages=2)


def _text(name, tiny, **real):
    import transformers

    call = {"input_ids": torch.randint(3, 90, (1, 16 if tiny else 4), device="cpu")}
    if tiny:
        return families.build(name), call
    config = transformers.AutoConfig.for_model(name, use_cache=False, **real)
    return families.task_of(name).from_config(config), call


def rwkv(tiny):
    """RWKV-4 7B."""
    return _text("rwkv", tiny)


def dbrx(tiny):
    """DBRX 132B."""
    attention = {"kv_n_heads": 8, "rope_theta": 5e5, "clip_qkv": 8}
    experts = {"hidden_size": 6144, "ffn_hidden_size": 10752, "moe_num_experts": 16, "moe_top_k": 4}
    sizes = {"d_model": 6144, "n_heads": 48, "n_layers": 40, "vocab_size": 100352}
    return _text("dbrx", tiny, attn_config=attention, ffn_config=experts, **sizes)


def squeezebert(tiny):
    return _text("squeezebert", tiny)


def longformer(tiny):
    return _text("longformer", tiny)


def qwen3_vl(tiny):
    """Qwen3-VL 2B, of which the vision tower is a fifth."""
    import transformers

    width, heads, layers = (32, 4, 3) if tiny else (2048, 16, 28)
    sections = [2, 1, 1] if tiny else [24, 20, 20]
    text = {
        "vocab_size": 96 if tiny else 151936,
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 2,
        "head_dim": width // heads,
        "rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "mrope_section": sections},
    }
    vision = {
        "depth": 3 if tiny else 24,
        "hidden_size": width // 2,
        "intermediate_size": 2 * width,
        "num_heads": heads // 2 if tiny else 16,
        "out_hidden_size": width,
        "patch_size": 2 if tiny else 16,
        "num_position_embeddings": 16 if tiny else 2304,
        "deepstack_visual_indexes": [1] if tiny else [5, 11, 17],
    }
    config = transformers.Qwen3VLConfig(
        text_config=text, vision_config=vision, image_token_id=5, tie_word_embeddings=True
    )
    ids = torch.tensor([[3, 5, 5, 5, 5, 4]], device="cpu")
    return transformers.Qwen3VLForConditionalGeneration(config), {
        "input_ids": ids,
        "mm_token_type_ids": (ids == 5).int(),
        "pixel_values": torch.randn(16, 6 * vision["patch_size"] ** 2),
        "image_grid_thw": torch.tensor([[1, 4, 4]], device="cpu"),
    }


DIFFUSERS = [unet, dit]
TRANSFORMERS = [resnet, convnext, rwkv, dbrx, squeezebert, longformer, qwen3_vl]
needs_diffusers = pytest.mark.skipif(
    not importlib.util.find_spec("diffusers"), reason="`make test-families` installs diffusers"
)
ALL = [*TRANSFORMERS, *(pytest.param(x, marks=needs_diffusers) for x in DIFFUSERS)]
