"""`make gpu`: tests and measures the GPU path, and writes one report to attach to a bug."""

import argparse
import getpass
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
import traceback
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from xml.etree import ElementTree

import torch

from vllm_kv_offload_plugin.admin.bench import TYPICAL_MODELS
from vllm_kv_offload_plugin.handlers.benchmark import CopyBench
from vllm_kv_offload_plugin.handlers.cuda.driver import open_driver
from vllm_kv_offload_plugin.handlers.cuda.handler import CudaHandler

from .devices import IS_REAL, any_gpu

_COPY_GOAL, _MATMUL_GOAL = 0.95, 0.98
_MOST_FAILURES = 20


def machine(options):
    def installed(package):
        try:
            return version(package)
        except PackageNotFoundError:
            return "absent"

    yield ", ".join(f"{name} {installed(name)}" for name in ("torch", "triton", "vllm")) + "."
    if IS_REAL:
        yield f"{torch.cuda.get_device_name()}, on {platform.machine()}."
        yield f"The driver's batch call: {open_driver().batch_call}."
    else:
        yield "**There is no GPU. The driver is simulated, so the times below mean nothing.**"


def tests(options):
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.xml")
        command = [sys.executable, "-m", "pytest", "-q", f"--junit-xml={results}"]
        # A process of its own, since a fault on the GPU spoils every later call.
        status = subprocess.run([*command, "-k", options.select, Path(__file__).parent]).returncode
        suite = ElementTree.parse(results).find("testsuite")
    yield ", ".join(f"{suite.get(n)} {n}" for n in ("tests", "failures", "errors", "skipped")) + "."
    problems = [(case, p) for case in suite for p in case if p.tag in ("failure", "error")]
    for case, problem in problems[:_MOST_FAILURES]:
        yield f"- `{case.get('name')}`: {problem.get('message', '').partition(chr(10))[0][:200]}"
    assert status == 0, f"pytest ended with status {status}"


def copies(options):
    yield "Scattered blocks, as a share of one contiguous pinned copy. `!` is below the goal."
    yield "\n| Shape | Outermost | Store | Load | Both | Matmuls meanwhile |\n" + "|---" * 6 + "|"
    for name, groups in TYPICAL_MODELS.items():
        for outermost in ("layers", "blocks"):
            with any_gpu() as gpu:
                bench = CopyBench(
                    groups,
                    (1 << 30) if IS_REAL else (4 << 20),
                    gpu.device,
                    blocks_outermost=outermost == "blocks",
                    handler_class=CudaHandler,
                )
                results = [*bench.compare(7), *([] if IS_REAL else [bench.compare_matmuls(2)])]
                bench.close()
            assert type(bench.handler) is CudaHandler, "CudaHandler can't be used here"
            yield f"| {name} | {outermost} | " + " | ".join(map(_cell, results)) + " |"


def _cell(result):
    share = median(ours / limit for ours, limit in zip(result.ours, result.limit, strict=True))
    mark = " `!`" * (share < (_COPY_GOAL if result.unit == "GB/s" else _MATMUL_GOAL))
    return f"{share:.1%} of {median(result.limit):.1f} {result.unit}{mark}"


def model(options):
    if not (find_spec("vllm") and options.model):
        yield "Not run: it needs vLLM, and a model."
        return
    from .real_model import compare

    yield from compare(options.model)


def anonymous(text):
    for private, public in ((Path.cwd(), "."), (sys.prefix, "PYTHON"), (Path.home(), "~")):
        text = text.replace(f"{private}/", f"{public}/")
    names = filter(None, (platform.node(), getpass.getuser()))
    return re.sub(rf"\b({'|'.join(map(re.escape, names))})\b", "NAME", text)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--select", default="", help="run only these tests, as by pytest's -k")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help='"" leaves it out'
    )
    options = parser.parse_args()
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    lines, failed = ["# GPU report"], False
    for part in (machine, tests, copies, model):
        lines.append(f"\n## {part.__name__.capitalize()}\n")
        started = time.monotonic()
        try:
            for line in part(options):
                lines.append(line)
        except Exception as error:
            traceback.print_exc()
            lines.append(f"\n**Failed:** {type(error).__name__}: {error}")
            failed = True
        lines.append(f"\nThis took {time.monotonic() - started:.0f} s.")
        options.report.write_text(anonymous("\n".join(lines)) + "\n")
    print(f"{options.report.read_text()}\nWrote {options.report}.")
    return failed


if __name__ == "__main__":
    sys.exit(main())
