"""`kv-offload check`: finds what would stop the start, before a model is loaded."""

import argparse
import json
from contextlib import closing

from ..admin.checks import check
from ..admin.launch import read_launch
from ..errors import UsageError
from ..planner.ask_vllm import Vllm
from .console import positive, typed

EXAMPLES = """
  kv-offload check vllm serve ./llama --kv-transfer-config '...' --tensor-parallel-size 2
  kv-offload check '{"cpu_bytes_to_use": "64GiB"}'
  kv-offload check kv-transfer-config.json --replicas 2 --model ./llama
  kv-offload check serve.yaml
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("config", help="a vllm serve command, JSON or vLLM's YAML: as it is, in a file, or -")
    add("--replicas", type=typed(positive), help="data-parallel replicas on this host")
    add("--model", help="also check the pool and the chunk against this model's sizes")
    add("--kv-offloading-size", help="as for vllm serve")


def run(options: argparse.Namespace) -> None:
    with closing(Vllm()) as vllm:
        launch = read_launch(options.config, options.kv_offloading_size, vllm)
        launch = launch._replace(
            model=options.model or launch.model, replicas=options.replicas or launch.replicas
        )
        findings, flag = check(launch, vllm)
    failures = sum(finding.status == "failed" for finding in findings)
    if options.json:
        checks = [finding._asdict() for finding in findings]
        report = {"ok": not failures, "checks": checks, "flag": None if failures else flag}
        print(json.dumps(report, indent=2))
    else:
        for finding in findings:
            print(f"{finding.status:<8}{finding.check}: {finding.detail}")
        if not failures:
            print(f"\nvllm serve MODEL {flag}")
            if "***" in flag:
                print("Put your secrets in place of ***.")
    if failures:
        raise UsageError(f"{failures} of {len(findings)} checks failed.")
