"""vLLM's `obj` tier: its settings, served by the s3 tier."""

from typing import Any, ClassVar, Literal

from pydantic import Field, SecretStr, field_validator

from .. import migration
from ..config import Place, StrictSettings
from .s3 import S3Settings, S3Tier
from .tier import ExpiringSettings, TierSettings


class _StoreConfig(StrictSettings):
    bucket: str
    endpoint_override: str
    scheme: Literal["http", "https"] = "http"
    region: str = ""
    ca_bundle: Place = ""
    access_key: SecretStr = SecretStr("")
    secret_key: SecretStr = SecretStr("")
    session_token: SecretStr = SecretStr("")
    backend_params: dict[str, Any] = Field({}, repr=False)

    @field_validator("backend_params")
    @classmethod
    def _refuse_nixl(cls, params: dict[str, Any]) -> dict[str, Any]:
        if params:
            raise ValueError(
                "these are NIXL's, but boto3 does the work here. Remove them; the AWS config file "
                "takes boto3's options, such as addressing_style"
            )
        return params


class ObjSettings(ExpiringSettings):
    _refused_values = migration.REFUSED_CLIENTS

    client: Literal["nixl-obj"] = "nixl-obj"
    store_config: _StoreConfig = Field(description="an object with bucket and endpoint_override")
    prefix: str = ""


class ObjTier(S3Tier):
    Settings: ClassVar[type[TierSettings]] = ObjSettings
    runs_in_helper = True

    def __init__(self, settings: ObjSettings) -> None:
        store = self._store = settings.store_config
        host = store.endpoint_override
        own = {
            "bucket": store.bucket,
            "endpoint": host if "://" in host else f"{store.scheme}://{host}" if host else None,
            "region": store.region or None,
        }
        common = settings.model_dump(exclude={"store_config", "client"})
        super().__init__(S3Settings.parse(common | own, "store_config"))
        self.given_settings = settings

    @property
    def secrets(self) -> list[str]:
        store = self._store
        return [
            s.get_secret_value() for s in (store.access_key, store.secret_key, store.session_token)
        ]

    def _client_options(self) -> dict[str, Any]:
        names = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token", "verify")
        values = (*self.secrets, self._store.ca_bundle)
        return {name: value for name, value in zip(names, values, strict=True) if value}
