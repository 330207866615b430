"""The tiers that a command's argument names: a folder, a URL, or those of a config."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlsplit

from ..errors import UsageError
from ..storage import create_tiers, label
from ..storage.fs.folder import FOLDER_NAME
from ..storage.health import describe
from ..storage.tier import Tier
from .config_file import connectors_in, is_inline, read_config

HELP = "a root_dir, valkey://HOST, s3://BUCKET/PREFIX[?endpoint=URL], or a config with tiers"


class Target(NamedTuple):
    name: str
    tier: Tier
    may_write: bool = True
    """As configured, whatever `tier` has been opened for."""

    @contextmanager
    def reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except UsageError:
            raise
        except Exception as error:  # Each client has kinds of its own.
            cause = describe(error, self.tier.secrets).rstrip(".")
            raise UsageError(f"Tier {self.name} failed: {cause}.") from None

    @contextmanager
    def opened(self) -> Iterator[Tier]:
        with self.reporting_errors():
            try:
                self.tier.open()
                yield self.tier
            finally:
                self.tier.close()

    @contextmanager
    def for_trial(self) -> Iterator["Target"]:
        with self.tier.for_trial() if self.may_write else nullcontext(self.tier) as tier:
            yield self._replace(tier=tier)


def tiers_of(text: str, **overrides: Any) -> list[Target]:
    try:
        entries = _entries(text)
    except (OSError, RuntimeError) as error:  # A closed folder, or an unknown ~user.
        raise UsageError(f"{text} can't be reached: {error}") from None
    except ValueError:  # Its message may quote a password.
        raise UsageError(f"The tier's name is malformed. Give {HELP}.") from None
    tiers = create_tiers([entry | overrides for entry in entries])
    return [
        Target(label(position, tier), tier, configured.settings.writes)
        for position, (tier, configured) in enumerate(
            zip(tiers, create_tiers(entries), strict=True)
        )
    ]


def _entries(text: str) -> list[dict[str, Any]]:
    if not is_inline(text):
        if text.startswith("s3://"):
            url = urlsplit(text)
            prefix = {"prefix": url.path} if url.path.strip("/") else {}
            return [{"type": "s3", "bucket": url.netloc, **prefix, **dict(parse_qsl(url.query))}]
        if "://" in text:
            return [{"type": "valkey", "url": text}]
        if (folder := Path(text).expanduser()).is_dir():
            root = folder.parent if folder.name == FOLDER_NAME else folder
            return [{"type": "fs", "root_dir": str(root)}]
        if text != "-" and not folder.exists():
            raise UsageError(f"There is no folder or file {text}. Give {HELP}.")
    config = read_config(text)
    entries = []
    for connector in connectors_in(config):
        extra = connector.get("kv_connector_extra_config", {})
        tiers = [extra] if "type" in extra else extra.get("secondary_tiers", [])
        if not isinstance(tiers, list) or not all(isinstance(tier, dict) for tier in tiers):
            raise UsageError("secondary_tiers must be a list of objects.")
        entries += tiers
    if not entries:
        raise UsageError(f"The config has no secondary_tiers. Give {HELP}.")
    return entries
