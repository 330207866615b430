"""Makes the connector's name known to vLLM."""

from contextlib import suppress


def register() -> None:
    """The `vllm.general_plugins` entry point. vLLM calls it in every process, maybe twice."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    with suppress(ValueError):  # The name is registered already.
        KVConnectorFactory.register_connector(
            "KVOffloadConnector", "vllm_kv_offload_plugin", "KVOffloadConnector"
        )
