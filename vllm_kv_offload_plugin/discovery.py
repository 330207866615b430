"""Finds a named class among the built-in ones, in an entry-point group, or in a module."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import entry_points
from typing import Generic, TypeVar, cast

from .config import ConfigError, as_spelt

T = TypeVar("T")


@dataclass(frozen=True)
class ExtensionPoint(Generic[T]):
    base: type
    built_in: Mapping[str, type[T]]
    entry_point_group: str
    name_setting: str
    module_setting: str

    def spelling(self, name: str, module_path: str | None) -> str:
        """Built-in names may be written in any case."""
        if module_path or name in self.built_in:
            return name
        is_installed = name in entry_points(group=self.entry_point_group).names
        return name if is_installed else as_spelt(name, self.built_in)

    def find(self, name: str, module_path: str | None) -> type[T]:
        chosen = f"{self.name_setting} {name!r}"
        try:
            found = self._load(self.spelling(name, module_path), module_path)
        except (ImportError, AttributeError) as error:
            raise ConfigError(
                f"{chosen} can't be loaded: {error}. Check that its package is installed beside "
                f"vLLM, and that {self.module_setting}, if set, names a module that defines it."
            ) from error
        if not (isinstance(found, type) and issubclass(found, self.base)):
            raise ConfigError(
                f"{chosen} must be a subclass of {self.base.__name__}, from {__package__}. A class "
                "for vLLM's own connector has to be ported: see docs/extending.md."
            )
        return cast(type[T], found)

    def _load(self, name: str, module_path: str | None) -> object:
        if module_path is not None:
            return getattr(import_module(module_path), name)
        if name in self.built_in:
            return self.built_in[name]
        installed = entry_points(group=self.entry_point_group)
        if name in installed.names:
            return installed[name].load()
        known = ", ".join(sorted({*self.built_in, *installed.names}))
        raise ConfigError(
            f"{self.name_setting} {name!r} is unknown. Choose one of: {known}. For a class of your "
            f"own, set {self.module_setting} or add a {self.entry_point_group!r} entry point."
        )
