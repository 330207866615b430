"""The command lines that the fixture stands for."""

from importlib.metadata import version
from typing import Any, NamedTuple

RELEASE = ".".join(version("vllm").split(".")[:2])


class Recipe(NamedTuple):
    """None leaves the choice to vLLM."""

    model: str
    kv_dtype: str = "auto"
    tp: int = 1
    block_size: int | None = None
    layout: str | None = None
    backend: str | None = None
    num_blocks: int | None = 6
    """None takes as many as fit in `planning.MEMORY`."""
    kv_transfer_config: Any = None
    """A `KVTransferConfig` or its fields. The connector is asked for a layout, but not built."""
    is_extensible: bool = False
    """Whether the tensors are views of vLLM's extensible KV cache. They are in host memory."""
    more: tuple[tuple[str, Any], ...] = ()
    """Further arguments of the engine."""

    @property
    def release(self) -> str:
        """The vLLM that records it. 0.35 has dropped Jamba."""
        return "0.34" if self.model.startswith("jamba") else "0.35"

    @property
    def name(self) -> str:
        block = self.block_size and f"block{self.block_size}"
        kv_dtype = self.kv_dtype != "auto" and self.kv_dtype
        words = (self.model, kv_dtype, f"tp{self.tp}", block, self.backend, self.layout)
        return " ".join(filter(None, words))


_RECIPES = [
    Recipe("llama-3.1-8b"),
    Recipe("llama-3.1-8b", layout="LBHNC"),
    Recipe("llama-3.1-8b", layout="LHBNC"),
    Recipe("llama-3.1-8b", layout="BLHNC"),
    Recipe("llama-3.1-8b", layout="BLNHC"),
    Recipe("llama-3.1-8b", layout="BHLNC"),
    Recipe("llama-3.1-8b", block_size=16, backend="TRITON_ATTN"),
    Recipe("llama-3.3-70b", "fp8", tp=8),
    Recipe("llama-3.3-70b", "fp8", tp=4, block_size=256, backend="FLASHINFER", layout="LBHNC"),
    Recipe("llama-4-scout", tp=4),
    Recipe("qwen3-32b", tp=2, block_size=64),
    Recipe("qwen3-next-80b", tp=2),
    Recipe("qwen3-next-80b", "fp8", tp=4, backend="FLASHINFER"),
    Recipe("qwen3.5-27b", tp=2, num_blocks=5),
    Recipe("qwen3.5-27b", "fp8", tp=4, layout="BLHNC"),
    Recipe("gemma-3-27b"),
    Recipe("gemma-3-27b", "fp8", tp=2, block_size=32, layout="BHLNC"),
    Recipe("gemma-3n-e4b"),
    Recipe("gemma-3n-e4b", layout="BLNHC"),
    Recipe("gemma-4-31b"),
    Recipe("gemma-4-31b", "fp8", tp=2, layout="BLHNC"),
    Recipe("gpt-oss-120b"),
    Recipe("gpt-oss-120b", "fp8", tp=2, block_size=128, layout="BLNHC"),
    Recipe("gpt-oss-120b", tp=4, layout="LHBNC"),
    Recipe("deepseek-v3", tp=8),
    Recipe("deepseek-v3", "fp8", tp=8, block_size=128),
    Recipe("deepseek-v3.2", tp=8),
    Recipe("deepseek-v3.2", "fp8", tp=8),
    Recipe("deepseek-v3.2", "fp8", tp=8, layout="BLHNC"),
    Recipe("deepseek-v4"),
    Recipe("deepseek-v4", "fp8", tp=4, layout="BLNHC"),
    Recipe("deepseek-v4", "fp8", block_size=512),
    Recipe("deepseek-v4", "fp8", tp=2, block_size=512, layout="BLNHC"),
    Recipe("kimi-linear-48b"),
    Recipe("kimi-linear-48b", "fp8", tp=2),
    Recipe("nemotron-h-nano-9b"),
    Recipe("nemotron-h-nano-9b", "fp8", tp=2, layout="BLNHC"),
    Recipe("nemotron-super-49b", tp=2),
    Recipe("jamba-mini"),
    Recipe("jamba-mini", tp=2, layout="LBHNC"),
]
RECIPES = {recipe.name: recipe for recipe in _RECIPES}
