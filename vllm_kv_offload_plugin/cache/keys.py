"""A request's chunk keys."""

from collections.abc import Iterator, Sequence


class Keys:
    """One key for each chunk of a request, from its first token on.

    Each key hashes the whole prefix up to the end of its chunk, so equal keys mean equal
    prefixes. They are packed side by side, which lets a run of them be compared at once.
    """

    __slots__ = ("count", "packed", "width")

    def __init__(self, keys: Sequence[bytes] = ()) -> None:
        self.packed = bytearray()
        self.width = 0
        self.count = 0
        self.extend(keys)

    @classmethod
    def from_packed(cls, packed: bytes | bytearray, width: int) -> "Keys":
        keys = cls()
        keys.packed += packed
        keys.width, keys.count = width, len(packed) // width
        return keys

    def extend(self, keys: Sequence[bytes]) -> None:
        if keys:
            self.width = len(keys[0])
            self.packed += b"".join(keys)
            self.count += len(keys)

    def between(self, start: int, stop: int) -> bytearray:
        return self.packed[start * self.width : stop * self.width]

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, chunk: int) -> bytes:
        if not 0 <= chunk < self.count:
            raise IndexError(chunk)
        return bytes(self.packed[chunk * self.width : (chunk + 1) * self.width])

    def __iter__(self) -> Iterator[bytes]:
        return map(self.__getitem__, range(self.count))
