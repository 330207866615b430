"""Processes that start with vLLM imported, which saves most of an engine's start.

They are forks of a server that has imported vLLM and done nothing else, so they inherit neither
the tests' state nor the plugin. They do share its seed for `hash()`.
"""

import gc
import os
import sys
from multiprocessing.context import ForkServerContext, ForkServerProcess
from multiprocessing.reduction import DupFd

# Only a matter of speed: a module that a release lacks is passed over.
_PRELOADED = [
    "vllm.v1.engine.core",
    "vllm.v1.executor.multiproc_executor",
    "vllm.v1.worker.cpu.standalone_model_runner",
    "torch_cpu_platform.worker",
    "vllm.entrypoints.cli.serve",
    "vllm.model_executor.models.transformers",
    "compressed_tensors",
    "numba",
]


class _Process(ForkServerProcess):
    """It has the caller's environment and output, where a plain one has the server's."""

    def __getstate__(self):
        return vars(self) | {"env": dict(os.environ), "outputs": {fd: DupFd(fd) for fd in (1, 2)}}

    def run(self):
        import torch

        # The server has only asked whether there is a GPU, for which vLLM would spawn its workers.
        torch.cuda._is_in_bad_fork = lambda: False
        gc.freeze()  # Or each of vLLM's collections would copy the server's heap.
        os.environ.clear()
        os.environ.update(self.env, VLLM_WORKER_MULTIPROC_METHOD="fork")
        for fd, output in self.outputs.items():
            os.dup2(output.detach(), fd)
        super().run()


class _Context(ForkServerContext):
    Process = _Process


FORKS = _Context()
FORKS.set_forkserver_preload(_PRELOADED)


def run_vllm(arguments, env, log, fresh):
    """The `vllm` command, as a process group of its own."""
    os.setsid()
    os.environ.update(env)
    with log.open("w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    if fresh:
        del os.environ["VLLM_WORKER_MULTIPROC_METHOD"]
        os.execv(sys.executable, [sys.executable, "-m", "vllm.entrypoints.cli.main", *arguments])

    from vllm.entrypoints.cli.main import main

    sys.argv = ["vllm", *arguments]
    main()
