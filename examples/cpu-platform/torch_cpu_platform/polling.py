"""vLLM's CPU runner, calling a KV connector through the hooks of its GPU runner.

From vLLM 0.35 those poll for finished copies between steps, and report them from another thread.
"""

from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.worker.cpu import standalone_model_runner
from vllm.v1.worker.gpu import kv_connector as gpu_hooks

_POLLS = hasattr(gpu_hooks.KVConnector, "poll")
_SPLITS_PREEMPTIONS = hasattr(gpu_hooks.KVConnector, "handle_preemptions")  # From vLLM 0.36.


class PollingRunner(standalone_model_runner.StandaloneCPUModelRunner):
    def initialize_kv_cache(self, *args, **kwargs):
        standalone_model_runner.get_kv_connector = self._gpu_hooks
        super().initialize_kv_cache(*args, **kwargs)

    def _gpu_hooks(self, config, kv_caches):
        if not _SPLITS_PREEMPTIONS:
            return gpu_hooks.get_kv_connector(config, kv_caches)
        return gpu_hooks.get_kv_connector(config, self.kv_cache_config, kv_caches, None)

    def execute_model(self, scheduler_output, *args, **kwargs):
        if _SPLITS_PREEMPTIONS and scheduler_output.kv_connector_metadata is not None:
            self.kv_connector.handle_preemptions(scheduler_output)
        return super().execute_model(scheduler_output, *args, **kwargs)

    def sample_tokens(self, grammar_output):
        output = super().sample_tokens(grammar_output)
        if _POLLS and output and (add_results := self.kv_connector.transfer_results_taker()):
            return _LateOutput(output, add_results)
        return output


class _LateOutput(AsyncModelRunnerOutput):
    """Takes the copies that have finished by the time it is sent."""

    def __init__(self, output, add_results):
        self.output = output
        self.add_results = add_results

    def get_output(self):
        self.add_results(self.output)
        return self.output

    def get_kv_connector_output(self):
        return self.output.kv_connector_output
