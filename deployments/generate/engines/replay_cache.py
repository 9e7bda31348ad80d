"""The replay engine's prefix cache. It saves no work, and only reports what a real one of its size would have held."""

from array import array
from functools import lru_cache
from itertools import takewhile

from cachetools import LRUCache

from deployments.generate.engines.base import Job
from deployments.routing.block_hashes import BLOCK, hash_blocks, hash_text


class ReplayCache:
    """Follows vLLM's rules: it holds whole blocks, and evicts from the end of the least recently used sequence."""

    def __init__(self, max_tokens: int) -> None:
        self._blocks: LRUCache[int, None] = LRUCache(max_tokens // BLOCK)
        self._newest: list[int] = []
        """The choices of one prompt come in a row, and all but the first change nothing."""
        self.tokens = max_tokens // BLOCK * BLOCK

    def look_up(self, job: Job) -> int:
        """Return how many of the job's tokens are cached, and cache them all."""
        if not self._blocks.maxsize:
            return 0
        sequence, block_hashes = job.sequence, _block_hashes(job, [])
        # An engine always computes the last token, because it needs that token's logits.
        reusable = (sequence.prompt_length + len(sequence.generated_ids) - 1) // BLOCK
        count = BLOCK * len(list(takewhile(self._blocks.__contains__, block_hashes[:reusable])))
        self._touch(block_hashes)
        return count

    def add(self, job: Job, new_ids: list[int]) -> None:
        if self._blocks.maxsize:
            self._touch(_block_hashes(job, new_ids))

    def _touch(self, block_hashes: list[int]) -> None:
        for block_hash in reversed(block_hashes) if block_hashes is not self._newest else ():
            self._blocks[block_hash] = None
        self._newest = block_hashes


def _block_hashes(job: Job, new_ids: list[int]) -> list[int]:
    token_ids = job.marked_ids() + array("i", new_ids)
    return _hashed(token_ids.tobytes(), hash_text(job.adapter, job.decoding.cache_salt))


@lru_cache(maxsize=2)
def _hashed(packed: bytes, seed: int) -> list[int]:
    return hash_blocks(array("i", packed), seed).tolist()
