"""A small real model, with our connector and with vLLM's own."""

import time
from contextlib import ExitStack
from functools import partial
from itertools import count
from statistics import median

from benchmarks.engines import BUILT_IN, both, engine_process, use_cpu_platform
from benchmarks.report import take_turns

from ..engine.harness import prompt, transfer_config
from . import spec
from .devices import IS_REAL

_LENGTHS, _ROUNDS = ((512, 2048, 7680), 7) if IS_REAL else ((256,), 2)
_SETTINGS = {"cpu_bytes_to_use": (4 << 30) if IS_REAL else (256 << 20)}
_GPU_ARGS = {
    "dtype": "auto",
    "enforce_eager": False,
    "max_model_len": 8192,
    "kv_cache_memory_bytes": 2 << 30,
    "gpu_memory_utilization": 0.3,
}
_CPU_ARGS = {"kv_cache_memory_bytes": 128 << 20}


def reload(engine, length, seed):
    """Milliseconds to the first token of a RAM hit.

    Its tokens are checked against a hit on the device, since a whole prefill rounds differently.
    """
    tokens = prompt(length + 1, seed)
    engine.ask(tokens)
    on_device = engine.ask(tokens)
    engine.wipe_device()
    assert engine.ask(tokens) == on_device == (on_device.tokens, length), "a reload differs"
    engine.wipe_device()
    started = time.perf_counter()
    assert engine.ask(tokens, 1).cached == length
    return 1000 * (time.perf_counter() - started), on_device.tokens


def handler_name(engine):
    return engine.llm.collective_rpc("handler_name")[0]


def compare(model):
    configs, args = both(**_SETTINGS), _GPU_ARGS if IS_REAL else _CPU_ARGS
    if IS_REAL:
        configs["vLLM"] = transfer_config(**_SETTINGS) | BUILT_IN
    else:
        use_cpu_platform()
        configs["ours"] = transfer_config(**_SETTINGS, **spec.SETTINGS)
    with ExitStack() as stack:
        calls = {}
        for name, config in configs.items():
            calls[name] = stack.enter_context(engine_process(model, config, **args))
            calls[name](reload, _LENGTHS[0], "warm-up")
        assert calls["ours"](handler_name) == "CudaHandler", "CudaHandler can't be used here"
        yield "Each reload gave the tokens of a hit on the device. Time to first token:\n"
        yield "| Tokens from RAM | vLLM | Ours | Ratio | Equal answers |\n" + "|---" * 5 + "|"
        for length in _LENGTHS:
            turns = {n: partial(_turn, call, length, count()) for n, call in calls.items()}
            pairs = list(zip(*take_turns(turns, _ROUNDS).values(), strict=True))
            theirs, ours = (median(pair[side][0] for pair in pairs) for side in (0, 1))
            ratio = median(b[0] / a[0] for a, b in pairs)
            equal = f"{sum(a[1] == b[1] for a, b in pairs)} of {len(pairs)}"
            yield f"| {length} | {theirs:.1f} ms | {ours:.1f} ms | {ratio:.2f} | {equal} |"


def _turn(call, length, seeds):
    return call(reload, length, next(seeds))
