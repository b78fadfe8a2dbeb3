"""Which instructions this machine has."""

import torch


def has_onednn() -> bool:
    """Whether this is an x86 CPU with at least AVX2."""
    vectors = torch.backends.cpu.get_cpu_capability()
    return torch.backends.mkldnn.is_available() and vectors.startswith("AVX")


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware multiplies bfloat16 itself. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        return torch.cpu._is_avx512_bf16_supported()
    return not has_onednn() and torch.ops.mkldnn._is_mkldnn_bf16_supported()  # Arm
