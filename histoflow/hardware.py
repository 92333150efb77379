"""What this machine can do."""

import torch

from histoflow.errors import HistoflowError


def pick_device(name: str = "auto") -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if name == "cpu" or name in {
        f"cuda{suffix}" for gpu in range(torch.cuda.device_count()) for suffix in ("", f":{gpu}")
    }:
        return torch.device(name)
    raise HistoflowError(
        f"device '{name}' is not available: this machine has cpu and {torch.cuda.device_count()} CUDA GPUs"
    )


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether bfloat16 runs in hardware. Where it is emulated it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16")) and torch.backends.cpu.get_cpu_capability() == "AVX512"
