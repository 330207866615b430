"""A spec for another accelerator has only to supply its handler."""

from vllm_kv_offload_plugin import DevicePages, HostPool, OffloadingSpec, TransferHandler

from .handler import AcmeHandler


class AcmeSpec(OffloadingSpec):
    def create_handler(self, pages: DevicePages, pool: HostPool) -> TransferHandler:
        return AcmeHandler(pages, pool)
