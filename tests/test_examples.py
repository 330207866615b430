import json
import re
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from vllm_kv_offload_plugin.config import Settings
from vllm_kv_offload_plugin.sizes import parse_size
from vllm_kv_offload_plugin.storage import create_tiers

MANIFEST = Path(__file__).parents[1] / "examples/kubernetes.yaml"
OBJECTS = {item["kind"]: item for item in yaml.safe_load_all(MANIFEST.read_text())}


@pytest.mark.parametrize("kind", OBJECTS)
def test_kubernetes_objects_match_the_schema(kind):
    kubernetes_validate.validate(OBJECTS[kind], "1.33", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(OBJECTS[kind] | {"misspelt": 1}, "1.33", strict=True)


def test_kubernetes_memory_and_volume_fit_the_settings():
    config = json.loads(OBJECTS["ConfigMap"]["data"]["config"])
    settings = Settings.parse(config["kv_connector_extra_config"])
    (tier,) = create_tiers(settings.secondary_tiers)
    volume = OBJECTS["PersistentVolumeClaim"]["spec"]["resources"]["requests"]["storage"]
    assert parse_size(volume) > 1.1 * tier.settings.max_bytes
    pod = OBJECTS["Deployment"]["spec"]["template"]["spec"]
    for container in (*pod["initContainers"], *pod["containers"]):
        assert parse_size(container["resources"]["limits"]["memory"]) > settings.cpu_bytes_to_use
        assert tier.settings.root_dir in [m["mountPath"] for m in container["volumeMounts"]]


def test_no_example_gives_the_connector_a_role_that_lets_clients_send_embeddings():
    root = MANIFEST.parents[1]
    files = [root / "README.md", *root.glob("docs/*.md"), *root.glob("examples/*.*")]
    ours = r'KVOffloadConnector",\s+"?kv_role"?[:=] ?"(\w+)'
    roles = [role for file in files for role in re.findall(ours, file.read_text())]
    assert len(roles) > 8
    assert set(roles) == {"kv_producer"}
