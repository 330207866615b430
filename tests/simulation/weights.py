"""Stand-ins for the weights and the LoRA adapters in the workers' memory."""

from collections import defaultdict

import torch

from vllm_kv_offload_plugin.storage.format.catalog import Namespace


class Identity:
    """Only the last rank's weights change, though the KV of all does."""

    def __init__(self, world, rank):
        self._world, self._rank = world, rank

    def _version(self):
        return self._world.weights * (self._rank == len(self._world.ranks) - 1)

    def __call__(self):
        self._world.reached["weights read"] += self._world.started
        return Namespace(bytes(32), f"{self._version()} {self._rank}".encode())

    def sample(self):
        """It misses every other update, as it would one to a single number."""
        return b"%d" % (self._version() // 2)


class _Adapter:
    def __init__(self, number, version):
        self.number, self.version = number, version


class Adapters:
    """As in vLLM, an adapter is loaded from its files when its first request runs."""

    def __init__(self):
        self.files = defaultdict(int)
        """The version at each path. None if it can't be read."""
        self._loaded = {}

    def retrain(self, number, in_place=False):
        """Unload it, or load it again at once."""
        self.files[f"/{number}"] += 1
        self._loaded.pop(number, None)
        if in_place:
            self._loaded[number] = _Adapter(number, self.files[f"/{number}"])

    def run(self, lora):
        """The version that a request runs with."""
        if lora and lora.lora_int_id not in self._loaded:
            self._loaded[lora.lora_int_id] = _Adapter(lora.lora_int_id, self.files[lora.lora_path])
        return self._loaded[lora.lora_int_id].version if lora else 0

    def loaded(self):
        return self._loaded

    def read(self, lora):
        if self.files[lora.lora_path] is None:
            raise FileNotFoundError(lora.lora_path)
        return _Adapter(lora.lora_int_id, self.files[lora.lora_path])

    def tensors(self, adapter):
        return [("weight", torch.tensor([adapter.number, adapter.version]))]
