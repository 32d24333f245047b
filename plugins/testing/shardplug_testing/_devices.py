"""The devices that a pool's ranks can have, and their backends. It imports no torch."""

_BACKENDS = {"cpu": "gloo", "sim": "simccl", "cuda": "nccl"}


def backend_for(device: str, cpu_backend: bool) -> str:
    """The argument of `init_process_group` for ranks on this kind of device."""
    if device not in _BACKENDS:
        raise ValueError(f"device must be 'cpu', 'sim' or 'cuda', not {device!r}")
    if device == "cpu" and not cpu_backend:
        raise ValueError("cpu_backend=False needs an accelerator, such as device='sim'")
    own = _BACKENDS[device]
    return f"cpu:gloo,{device}:{own}" if cpu_backend and device != "cpu" else own
