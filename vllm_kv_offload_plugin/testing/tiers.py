"""What every tier must do."""

import mmap
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pytest

from ..storage import create_tiers
from ..storage.tier import Buffer, Record, Tier


def open_tier(settings: dict[str, Any]) -> Tier:
    (tier,) = create_tiers([settings])
    tier.open()
    return tier


def buffers(*sizes: int, fill: int | None = None) -> list[Buffer]:
    """Page-aligned, like a pool's frames."""
    made = [np.frombuffer(mmap.mmap(-1, size), np.uint8) for size in sizes]
    for buffer in made:
        buffer[:] = (
            np.random.default_rng(len(buffer)).integers(256, size=len(buffer))
            if fill is None
            else fill
        )
    return made


def record(*sizes: int, fill: int | None = None, used_ns: int = 0) -> Record:
    return Record(os.urandom(32), buffers(*sizes, fill=fill), used_ns)


def read_back(tier: Tier, key: bytes, *sizes: int) -> Any:
    target = Record(key, buffers(*sizes, fill=0))
    (size,) = tier.read([target])
    return target.to_bytes() if size == target.size else size


class TierContract:
    """Subclass it, and give it a `settings` fixture: an entry of `secondary_tiers`."""

    @pytest.fixture
    def tier(self, settings: dict[str, Any]) -> Iterator[Tier]:
        tier = open_tier(settings)
        yield tier
        tier.close()

    @pytest.mark.parametrize(
        "sizes", [(1,), (4096,), (8192, 4096, 64), (1000, 4096, 64), (3 << 20, 64), (4096,) * 1100]
    )
    def test_value_comes_back_however_it_is_split(self, tier: Tier, sizes: tuple[int, ...]) -> None:
        written = record(*sizes)
        assert tier.write([written]) == 1
        assert read_back(tier, written.key, *sizes) == written.to_bytes()
        assert read_back(tier, written.key, sum(sizes)) == written.to_bytes()

    def test_batches_keep_their_order(self, tier: Tier) -> None:
        records = [record(100, fill=number) for number in range(40)]
        assert tier.write(records[::2]) == 20
        keys, present = [r.key for r in records], [True, False] * 20
        assert tier.contains(keys) == present
        assert tier.refresh([Record(key, (), 1) for key in keys]) == present
        targets = [Record(key, buffers(100, fill=255)) for key in keys]
        assert tier.read(targets) == [100, None] * 20
        assert [t.to_bytes() for t in targets[::2]] == [r.to_bytes() for r in records[::2]]

    @pytest.mark.parametrize("expected", [4095, 4097, 8192])
    def test_value_of_another_size_shows(self, tier: Tier, expected: int) -> None:
        for written in (record(4096), record(20_000)):
            tier.write([written])
            assert read_back(tier, written.key, expected) not in (None, expected)
            assert isinstance(read_back(tier, written.key, expected), int)

    @pytest.mark.parametrize("wanted", [(100,), (4096, 8192), (4096, 60_000), (70_000,)])
    def test_start_of_a_value_comes_back(self, tier: Tier, wanted: tuple[int, ...]) -> None:
        written = record(70_000)
        tier.write([written])
        target = Record(written.key, buffers(*wanted, fill=0))
        assert tier.read_start(target, written.size)
        assert target.to_bytes() == written.to_bytes()[: target.size]
        assert not tier.read_start(record(*wanted), written.size)

    def test_deleted_value_is_gone_and_can_be_written_again(self, tier: Tier) -> None:
        written = record(100)
        tier.write([written])
        tier.delete([written.key, os.urandom(32)])
        assert tier.refresh([written]) == tier.contains([written.key]) == [False]
        tier.write([written])
        assert read_back(tier, written.key, 100) == written.to_bytes()

    def test_scan_lists_what_is_there(self, tier: Tier) -> None:
        if type(tier).scan is Tier.scan:
            pytest.skip("this tier does not list its values")
        kept, deleted = [record(100), record(5000)], record(100)
        tier.write([*kept, deleted])
        tier.delete([deleted.key])
        listings = list(tier.scan())
        found = {listing.key: listing for listing in listings}
        assert len(found) == len(listings) and deleted.key not in found
        assert tier.exact_sizes([found[r.key] for r in kept]) == [100, 5000]

    def test_another_instance_sees_whole_values_only(
        self, tier: Tier, settings: dict[str, Any]
    ) -> None:
        other, key = open_tier(settings), os.urandom(32)

        def race(number: int) -> Any:
            user = (tier, other)[number % 2]
            user.write([Record(key, buffers(300_000, fill=number))])
            return read_back(user, key, 300_000)

        with ThreadPoolExecutor(4) as threads:
            seen = list(threads.map(race, range(12)))
        # While the first write is under way, a store may skip another, and show neither.
        assert all(value is None or len(set(value)) == 1 for value in seen)
        assert len(set(read_back(other, key, 300_000))) == 1
        other.close()
