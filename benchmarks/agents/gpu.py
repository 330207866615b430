"""What work would cost on two H100s, for a model of 48 layers with 3B of 30B parameters active.

This is a model, not a measurement. All counts are of the real model's tokens.
"""

DEVICE_TOKENS = 1_000_000
STEP_TOKENS = 8192
TOKEN_BYTES = 98_304
COPY_GB_S = 100.0
"""Between the device and RAM: 50 for each GPU."""
STEP_S = 0.005

_TOKEN_FLOPS = 6.6e9
_ATTENTION_FLOPS = 4 * 48 * 4096
"""For each earlier token."""
_FLOPS_A_SECOND = 8e14
_BYTES_A_SECOND = 5e12


def prefill_s(before: int, tokens: int) -> float:
    return tokens * (_TOKEN_FLOPS + _ATTENTION_FLOPS * (before + tokens / 2)) / _FLOPS_A_SECOND


def decode_s(before: int, tokens: int) -> float:
    return tokens * TOKEN_BYTES * (before + tokens / 2) / _BYTES_A_SECOND
