"""Gives an engine on the CPU the CUDA handler, on a simulated GPU whose copies take their time."""

from vllm_kv_offload_plugin import OffloadingSpec
from vllm_kv_offload_plugin.handlers.cuda.handler import CudaHandler

from .simulated_gpu import SimulatedGpu

SETTINGS = {"spec_name": "SimulatedGpuSpec", "spec_module_path": __name__}


class SimulatedGpuSpec(OffloadingSpec):
    gpu = None
    """This process's."""

    def create_handler(self, pages, pool):
        SimulatedGpuSpec.gpu = SimulatedGpu()
        self._installation = self.gpu.installed()
        self._installation.__enter__()  # For the life of the worker.
        handler = CudaHandler(pages, pool)
        self.gpu.longest_delay_s = self.settings.spec_options.get("longest_delay_s", 0)
        poll = handler.poll

        def poll_unless_a_rule_was_broken():
            assert not self.gpu.violations, self.gpu.violations
            return poll()

        handler.poll = poll_unless_a_rule_was_broken
        return handler
