import pytest


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--extra"):
        items[:] = [item for item in items if not item.get_closest_marker("extra")]
    for item in items:
        if item.path.parent.name == "engine":
            item.add_marker(pytest.mark.engine)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    from torch_cpu_platform.tiny_models import write_models

    folder = tmp_path_factory.mktemp("models")
    write_models(folder)
    return folder
