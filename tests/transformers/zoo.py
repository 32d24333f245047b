"""Tiny models with random weights. transformers is slow to import, so only the ranks do that."""

import copy

import torch
from tests.sharding.helpers import assert_close, assert_same_gradients

import shardplug

VOCABULARY = 53
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 24,
    "intermediate_size": 44,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "max_position_embeddings": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.2,
}
GROUPED = {"num_key_value_heads": 3, "head_dim": 4}
EXPERTS = {**GROUPED, "num_experts_per_tok": 2}
SEQ2SEQ = {"decoder_start_token_id": 1, "decoder_attention_heads": 3, "decoder_layers": 2}
T5 = {"d_kv": 4, "d_ff": 44, "num_heads": 5, "num_decoder_layers": 2, "decoder_start_token_id": 0}
IMAGE = {"image_size": 8, "patch_size": 4}

#: By model type: the Auto class, and what its config needs beside COMMON.
MODELS = {
    "llama": ("CausalLM", {**GROUPED, "tie_word_embeddings": True}),
    "qwen2": ("CausalLM", {"num_key_value_heads": 2}),
    "qwen3": ("CausalLM", GROUPED),
    "mistral": ("CausalLM", {**GROUPED, "sliding_window": 3}),
    "gemma": ("CausalLM", {"num_key_value_heads": 1, "head_dim": 4}),
    "gemma2": ("CausalLM", GROUPED),
    "gemma3_text": ("CausalLM", GROUPED),
    "phi": ("CausalLM", {}),
    "phi3": ("CausalLM", {"num_key_value_heads": 3}),
    "olmo2": ("CausalLM", {"num_key_value_heads": 3}),
    "cohere": ("CausalLM", {"num_key_value_heads": 3}),
    "gpt2": ("CausalLM", {}),
    "gpt_neox": ("CausalLM", {"rotary_pct": 0.5}),
    "gptj": ("CausalLM", {"rotary_dim": 2}),
    "gpt_bigcode": ("CausalLM", {}),
    "falcon": ("CausalLM", {"new_decoder_architecture": True, "num_kv_heads": 3}),
    "bloom": ("CausalLM", {}),
    "opt": ("CausalLM", {"ffn_dim": 44, "word_embed_proj_dim": 12}),
    "mixtral": ("CausalLM", {**EXPERTS, "num_local_experts": 3}),
    "qwen2_moe": (
        "CausalLM",
        {
            **EXPERTS,
            "num_experts": 3,
            "moe_intermediate_size": 12,
            "shared_expert_intermediate_size": 10,
        },
    ),
    "gpt_oss": ("CausalLM", {**EXPERTS, "num_local_experts": 3}),
    "deepseek_v3": (
        "CausalLM",
        {
            "num_key_value_heads": 6,
            "q_lora_rank": 8,
            "kv_lora_rank": 8,
            "qk_rope_head_dim": 2,
            "qk_nope_head_dim": 4,
            "v_head_dim": 4,
            "first_k_dense_replace": 1,
            "n_routed_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 12,
            "n_group": 2,
            "topk_group": 1,
        },
    ),
    "bert": ("MaskedLM", {}),
    "distilbert": ("MaskedLM", {"hidden_dim": 44}),
    "albert": ("MaskedLM", {"embedding_size": 8}),
    "modernbert": ("MaskedLM", {"cls_token_id": 1, "sep_token_id": 2}),
    "t5": ("Seq2SeqLM", {**T5, "num_attention_heads": 5}),
    "bart": ("Seq2SeqLM", {**SEQ2SEQ, "encoder_ffn_dim": 44, "decoder_ffn_dim": 44}),
    "vit": ("ImageClassification", IMAGE),
}


def build(name, **options):
    import transformers

    task, own = MODELS[name]
    config = transformers.AutoConfig.for_model(name, **{**COMMON, **own, **options})
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config).eval()
    with torch.no_grad():  # a bias of zeros would hide being added twice
        for x in model.parameters():
            x += 0.1 * torch.randn_like(x) * (x.ndim == 1)
    return model


def sharded_copy(dense):
    model = copy.deepcopy(dense)
    return shardplug.shard_module(model, shardplug.auto_plan(model))


def batch_for(model):
    """Two samples, of which one is padded."""
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(2, 3, 8, 8), "labels": torch.tensor([0, 1])}
    ids, mask = torch.randint(3, VOCABULARY, (2, 5)), torch.ones(2, 5, dtype=torch.long)
    ids[1, 3:] = mask[1, 3:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def assert_trains_alike(model, dense):
    batch, outputs = batch_for(dense), []
    for each in (model, dense):
        torch.manual_seed(1)
        outputs.append(each(**batch))
        outputs[-1].loss.backward()
    assert_close(outputs[0].logits, outputs[1].logits)
    assert_close(outputs[0].loss, outputs[1].loss)
    assert_same_gradients(model, dense, allow_unused=True)


def share_of(model):
    """The part of the parameters that this rank holds."""
    held = sum(getattr(x, "local_tensor", x.detach)().numel() for x in model.parameters())
    return held / sum(x.numel() for x in model.parameters())
