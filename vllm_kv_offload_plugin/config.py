"""Every setting of `kv_connector_extra_config`, parsed once."""

import difflib
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from . import migration
from .errors import UsageError
from .sizes import parse_size


class ConfigError(UsageError, ValueError):
    """A setting that stops the start. The message names the cause and the fix."""


def _not_a_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number, not true or false")
    return value


def expanded(text: str) -> str:
    if variable := re.search(r"\$(\{\w+\}?|\(\w+\)?|[A-Za-z_]\w*)", text):
        raise ValueError(
            f"{variable[0]} was not expanded: that does not happen in single quotes, or in a "
            "file. Write the value itself"
        )
    return text


def _nameable(text: str) -> str:
    with suppress(UnicodeError):
        if b"\0" not in text.encode(sys.getfilesystemencoding(), "surrogateescape"):
            return text
    raise ValueError(
        "it has a character that no path can have here. Leave that out, or set LC_ALL=C.UTF-8"
    )


def as_spelt(name: str, known: Iterable[str]) -> str:
    """The known name that differs from `name` only in its case, or else `name`."""
    return next((own for own in known if own.lower() == name.lower()), name)


Place = Annotated[str, AfterValidator(expanded), AfterValidator(_nameable)]
"""A path or an address."""
Size = Annotated[int, BeforeValidator(parse_size)]
SizeOrZero = Annotated[int, BeforeValidator(lambda v: 0 if v in (0, "0") else parse_size(v))]
Count = Annotated[int, BeforeValidator(_not_a_bool)]
AccessMode = Literal["readwrite", "read", "write"]
Priority = Annotated[Count, Field(ge=-16, le=16)]
Seconds = Annotated[float, BeforeValidator(_not_a_bool), Field(allow_inf_nan=False)]


class StrictSettings(BaseModel):
    """Frozen settings that refuse unknown keys, and suggest the nearest known one."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    _no_effect: ClassVar[Mapping[str, str]] = {}
    _refused: ClassVar[Mapping[str, str]] = {}
    _refused_values: ClassVar[Mapping[tuple[str, str], str]] = {}

    @field_validator("*", mode="before")
    @classmethod
    def _choose_in_any_case(cls, value: Any, info: ValidationInfo) -> Any:
        options = get_args(cls.model_fields[info.field_name or ""].annotation)
        options += tuple(inner for option in options for inner in get_args(option))
        names = [option for option in options if isinstance(option, str)]
        return as_spelt(value, names) if isinstance(value, str) and value not in names else value

    @classmethod
    def _ignored(cls, values: Mapping[str, Any]) -> dict[str, str]:
        """The keys of `values` that are accepted but do nothing, and why."""
        return {
            k: why for k, why in cls._no_effect.items() if k in values and k not in cls.model_fields
        }

    @classmethod
    def parse(cls, values: Mapping[str, Any], where: str = "kv_connector_extra_config") -> Self:
        for (key, value), fix in cls._refused_values.items():
            if str(values.get(key)).lower() == value.lower():
                raise ConfigError(f"Bad {where}: {key} {value!r} is not supported. {fix}.")
        ignored = cls._ignored(values)
        try:
            return cls.model_validate({k: v for k, v in values.items() if k not in ignored})
        except ValidationError as error:
            problems = " ".join(cls._explain(problem) for problem in error.errors())
            raise ConfigError(f"Bad {where}: {problems}") from None

    @classmethod
    def _explain(cls, problem: Mapping[str, Any]) -> str:
        name = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            if name in cls._refused:
                return f"{name!r} is not supported. {cls._refused[name]}."
            if nearest := difflib.get_close_matches(name, cls.model_fields, n=1):
                return f"{name!r} is not a setting. Did you mean {nearest[0]!r}?"
            return f"{name!r} is not a setting. The settings are: {', '.join(cls.model_fields)}."
        if problem["type"] == "missing" and (field := cls.model_fields.get(name)):
            return f"{name} is required: {field.description}."
        message = problem["msg"].removeprefix("Value error, ")
        return f"{name}: {message}." if name else f"{message}."


class Settings(StrictSettings):
    """See docs/configuration.md."""

    _no_effect = migration.NO_EFFECT
    _refused = migration.REFUSED
    _refused_values = migration.REFUSED_VALUES

    cpu_bytes_to_use: Size = Field(description='the host RAM to use, such as "64GiB"')
    blocks_per_chunk: Count | None = Field(None, ge=1)
    block_size: Count | None = Field(None, ge=1)
    eviction_policy: str = "hazard"
    cache_policy_module_path: str | None = Field(None, min_length=1)
    tenant_quotas: dict[Annotated[str, Field(min_length=1)], Size] = Field({}, max_length=1024)
    tenant_salts_env: str | None = Field(None, pattern=r"^[A-Za-z_]\w*$")
    priority_range: tuple[Priority, Priority] = (0, 0)
    max_retained_share: float = Field(0.25, ge=0, le=0.9)
    max_pinned_bytes: SizeOrZero = 0
    warm_start: bool = False
    record_trace: Place | None = Field(None, min_length=1)
    record_trace_max_bytes: Size = 1 << 30
    spill: bool = True
    store_threshold: Count = Field(0, ge=0)
    max_tracker_size: Count = Field(64_000, ge=1)
    offload_prompt_only: bool = False
    access_mode: AccessMode = "readwrite"
    allow_explain: bool = False
    self_describing_kv_events: bool = False
    router_kv_events: bool = False
    max_hold_s: Seconds = Field(450.0, ge=0)
    lookup_timeout_s: Seconds = Field(5.0, ge=0)
    transfer_timeout_s: Seconds = Field(30.0, gt=0)
    sync_load_budget_bytes: SizeOrZero = 0
    async_init: bool = False
    async_init_pin_pace: float = Field(2.0, ge=0, le=1000)
    secondary_tiers: list[dict[str, Any]] = Field(default_factory=list, repr=False)
    canonical_layout: bool = False
    canonical_kv: bool = True
    probe_timeout_s: Seconds = Field(0.5, gt=0)
    tier_min_tokens: Count = Field(128, ge=0)
    load_or_recompute: bool = True
    weights_are_fixed: bool = False
    spec_name: str = "CPUOffloadingSpec"
    spec_module_path: str | None = Field(None, min_length=1)
    spec_options: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if self.blocks_per_chunk is not None and self.block_size is not None:
            raise ValueError("blocks_per_chunk and block_size both set the chunk size. Keep one")
        if sum(self.tenant_quotas.values()) > self.cpu_bytes_to_use:
            raise ValueError("tenant_quotas add up to more than cpu_bytes_to_use. Lower them")
        if self.max_pinned_bytes * 2 > self.cpu_bytes_to_use:
            raise ValueError("max_pinned_bytes is more than half of cpu_bytes_to_use. Lower it")
        if not self.priority_range[0] <= 0 <= self.priority_range[1]:
            raise ValueError("priority_range must be [lowest, highest], and include the default, 0")
        return self
