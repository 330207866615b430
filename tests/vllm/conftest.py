from ..simulation.fixtures import start  # noqa: F401
