"""What programs written against a release rely on."""

import hashlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import vllm_kv_offload_plugin as plugin

ROOT = Path(__file__).parents[1]
RELEASED_EXAMPLE = {
    "acme_kv/__init__.py": "66e6bda97a2a7c9f",
    "acme_kv/handler.py": "17b72fa4bc59efc4",
    "acme_kv/policy.py": "4a7e2480539eadf2",
    "acme_kv/spec.py": "c2684c211228a8cf",
    "acme_kv/tier.py": "7a47c94e1cbbf24b",
    "tests/test_contracts.py": "8ed42210b231ff03",
}


@pytest.mark.parametrize("file", RELEASED_EXAMPLE)
def test_example_of_the_first_release_is_still_run_unchanged(file):
    content = (ROOT / "examples/extension" / file).read_bytes()
    assert hashlib.sha256(content).hexdigest()[:16] == RELEASED_EXAMPLE[file]


@pytest.mark.parametrize("name", ["OffloadingSpec", "OffloadingManager", "Policy", "CacheView"])
def test_public_signatures_take_only_public_types(name):
    signatures = [
        str(inspect.signature(method))
        for method_name, method in inspect.getmembers(getattr(plugin, name), inspect.isfunction)
        if method_name == "__init__" or not method_name.startswith("_")
    ]
    types = set(re.findall(r"\b[A-Z][a-zA-Z]*[a-z]\b", " ".join(signatures)))
    assert types - {"None", "True", "Sequence"} <= set(plugin.__all__)


@pytest.mark.slow
def test_neither_half_imports_vllm():
    code = (
        "import sys, vllm_kv_offload_plugin.scheduler.half,"
        "vllm_kv_offload_plugin.worker.startup; sys.exit('vllm' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
