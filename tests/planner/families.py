"""A tiny model of any family of transformers, made by shrinking the family's default config."""

import torch

VOCABULARY = 96
#: By size: the names that configs give it.
_SIZES = {
    VOCABULARY: "vocab_size decoder_vocab_size src_vocab_size tgt_vocab_size "
    "vocab_size_per_layer_input",
    32: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size word_embed_proj_dim "
    "attention_hidden_size pooler_hidden_size lru_width max_position_embeddings n_positions "
    "max_seq_len input_embedding_size output_embedding_size d_embed",
    64: "intermediate_size ffn_dim encoder_ffn_dim decoder_ffn_dim d_ff dff n_inner hidden_dim "
    "ffn_hidden_size d_inner intermediate_size_mlp mamba_d_ssm dense_intermediate_size",
    16: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "moe_shared_expert_intermediate_size expert_ffn_hidden_size q_lora_rank kv_lora_rank "
    "image_size",
    8: "head_dim d_kv d_head kv_channels v_head_dim qk_head_dim linear_key_head_dim "
    "linear_value_head_dim mamba_n_heads mamba_d_head mamba_num_heads mamba_head_dim",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads num_key_value_heads num_experts num_local_experts n_routed_experts "
    "moe_num_experts qk_rope_head_dim qk_nope_head_dim rotary_dim patch_size state_size "
    "mamba_d_state ssm_state_size chunk_size mamba_chunk_size linear_num_key_heads "
    "linear_num_value_heads attention_window",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers "
    "num_decoder_layers num_experts_per_tok moe_k moe_topk moe_top_k n_groups mamba_n_groups "
    "eos_token_id sep_token_id",
    1: "n_group topk_group first_k_dense_replace bos_token_id cls_token_id decoder_start_token_id",
    0: "pad_token_id",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
#: What a family needs beside those.
_OWN = {
    "bamba": {"attn_layer_indices": [1]},
    "codegen": {"n_head": 8, "rotary_dim": 2},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 16, "moe_top_k": 2},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "mamba2": {"num_heads": 8},
    "nemotron": {"num_key_value_heads": 2},
    "qwen3_next": {"layer_types": ["linear_attention", "full_attention"]},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"]},
    **{name: {"head_dim": 8} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    **{name: {"decoder_start_token_id": 0} for name in ("longt5", "switch_transformers", "t5")},
}
_TASKS = ("Seq2SeqLM", "MaskedLM", "CausalLM", "ImageClassification")


def task_of(name):
    """The first Auto class that has this family."""
    import transformers

    kind = transformers.CONFIG_MAPPING[name]
    tasks = (getattr(transformers, f"AutoModelFor{task}") for task in _TASKS)
    return next(task for task in tasks if kind in task._model_mapping)


def build(name, **options):
    import transformers

    usual = transformers.AutoConfig.for_model(name).to_dict()
    small = {k: n for k, n in _SMALL.items() if type(usual.get(k)) is int}
    if "pad_token_id" in usual:
        small["pad_token_id"] = 0
    if "num_key_value_heads" in small and "kv_lora_rank" not in small:
        small["num_key_value_heads"] = 2
    if "kv_lora_rank" in small:
        small.pop("head_dim", None)
    config = transformers.AutoConfig.for_model(name, **(small | _OWN.get(name, {}) | options))
    config.use_cache = False
    with torch.device("meta"):
        size = sum(x.numel() for x in task_of(name).from_config(config).parameters())
    assert size < 3e6, f"{name} still has {size} parameters"
    torch.manual_seed(0)
    model = task_of(name).from_config(config).eval()
    with torch.no_grad():  # a bias of zeros would hide being added twice
        for x in model.parameters():
            x += 0.1 * torch.randn_like(x)
    return model


def batch_for(model):
    generator = torch.Generator().manual_seed(0)
    if model.main_input_name == "pixel_values":
        size = getattr(model.config, "image_size", 32)
        pixels = torch.randn(2, 3, size, size, generator=generator)
        return {"pixel_values": pixels, "labels": torch.tensor([0, 1])}
    ids = torch.randint(3, VOCABULARY, (2, 8), generator=generator)
    return {"input_ids": ids, "labels": ids}
