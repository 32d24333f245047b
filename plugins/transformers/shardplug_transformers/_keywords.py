"""The keywords of transformers' `from_pretrained` that ours does not serve."""

from typing import Any

from shardplug_transformers._files import NO_GGUF, USE_TRANSFORMERS

# These change nothing here: they ask for what always happens, or transformers ignores them too.
_IGNORED = {
    *("low_cpu_mem_usage", "disable_mmap", "tqdm_class", "proxies", "resume_download", "mirror"),
    *("code_revision", "offload_state_dict", "_fast_init"),
}
_REASONS = {
    "device_map max_memory": (
        "it deals whole layers to the devices of one process, and here each rank holds a part of "
        "every layer. Pass device= for where this rank keeps its part, and memory_per_rank= to "
        "limit its size"
    ),
    "offload_folder offload_buffers": (
        "shards are never offloaded. To hold less on a rank, start more ranks"
    ),
    "tp_plan tp_size distributed_config device_mesh": (
        "it asks for transformers' own parallelism, whose place shardplug takes. Leave it out, or "
        "choose the split with data=, tensor= or mesh="
    ),
    "quantization_config load_in_8bit load_in_4bit": (
        "only unquantized weights can be read. To quantize them while loading, pass "
        "quantize='int8' or quantize='int4'"
    ),
    "gguf_file": NO_GGUF,
    "from_tf from_flax": "only safetensors and .bin files are read. Convert the model first",
    "state_dict": "only files are read. Load the model, and then call its load_state_dict",
    "adapter_kwargs": "load the base model, and then pass them to its load_adapter",
    "use_kernels kernel_config kernels_mode allow_all_kernels": (
        "kernels from the hub would see only this rank's shard. Leave it out"
    ),
    "fusion_config": f"the weights are not fused here. {USE_TRANSFORMERS}",
    "use_auth_token": "its name is now token",
}
_REFUSED = {key: reason for keys, reason in _REASONS.items() for key in keys.split()}


def without_foreign(keywords: dict[str, Any]) -> dict[str, Any]:
    """The keywords that may be settings of a config. Raises for one that cannot be served."""
    for key, value in keywords.items():
        if key in _REFUSED and value is not None and value is not False and value != {}:
            raise ValueError(f"from_pretrained cannot serve {key}=: {_REFUSED[key]}")
    return {k: v for k, v in keywords.items() if k not in _IGNORED and k not in _REFUSED}
