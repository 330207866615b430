"""Reads the arguments of `vllm serve` and `vllm run-batch` with vLLM's own parser."""

from . import h100  # noqa: F401  Without a platform, vLLM can't even build its parser.

# isort: split
from importlib import import_module
from types import SimpleNamespace
from typing import Any, NoReturn

from vllm.config import KVTransferConfig, VllmConfig
from vllm.utils.argparse_utils import FlexibleArgumentParser

_PARSERS = {
    "serve": "vllm.entrypoints.common.cli_args",
    "run-batch": "vllm.entrypoints.launchers.run_batch",
}
_TRANSFER_FIELDS = (
    "kv_connector",
    "kv_connector_module_path",
    "kv_role",
    "kv_load_failure_policy",
    "kv_connector_extra_config",
)
_SIZE_ARGUMENTS = (
    "dtype",
    "kv_cache_dtype",
    "kv_cache_dtype_skip_layers",
    "mamba_cache_dtype",
    "mamba_ssm_cache_dtype",
    "block_size",
    "tensor_parallel_size",
    "disable_sliding_window",
    "max_model_len",
    "hf_overrides",
)


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def read_command(words: list[str]) -> dict[str, Any]:
    """`words` follow `vllm`."""
    parser = _Parser()
    command = parser.add_subparsers().add_parser(words[0])
    import_module(_PARSERS[words[0]]).make_arg_parser(command)
    args = parser.parse_args(words)
    # The parser gives each default its type, so it has to parse them too.
    defaults = command.parse_args(["-i", "", "-o", ""] if words[0] == "run-batch" else [])
    config = SimpleNamespace(cache_config=args, kv_transfer_config=args.kv_transfer_config)
    VllmConfig._post_init_kv_transfer_config(config)  # It applies --kv-offloading-size.
    default = KVTransferConfig()
    model = getattr(args, "model_tag", None) or _changed(args, defaults, ("model",)).get("model")
    return {
        "config": _changed(config.kv_transfer_config or default, default, _TRANSFER_FIELDS),
        "model": model,
        "arguments": _changed(args, defaults, _SIZE_ARGUMENTS),
        "replicas": args.data_parallel_size_local or args.data_parallel_size,
    }


def _changed(values: object, defaults: object, names: tuple[str, ...]) -> dict[str, Any]:
    return {n: getattr(values, n) for n in names if getattr(values, n) != getattr(defaults, n)}
