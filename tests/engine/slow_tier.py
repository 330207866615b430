import time

from vllm_kv_offload_plugin.storage.fs.tier import FsTier


class SlowTier(FsTier):
    runs_in_helper = True

    def write(self, records):
        time.sleep(0.5)
        return super().write(records)
