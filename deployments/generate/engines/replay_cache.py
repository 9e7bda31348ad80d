"""The replay engine's prefix cache. It saves nothing, and only tells what a real one of its size would have held."""

from collections import OrderedDict
from itertools import takewhile

from deployments.generate.engines.base import Job
from deployments.routing.block_hashes import BLOCK, hash_blocks, hash_text


def _block_hashes(job: Job, token_ids: list[int]) -> list[int]:
    return hash_blocks(token_ids, hash_text(job.adapter, job.decoding.cache_salt))


class ReplayCache:
    """As in vLLM: whole blocks, and the end of the sequence that was used longest ago goes first."""

    def __init__(self, most_tokens: int) -> None:
        self._most = most_tokens // BLOCK
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def look_up(self, job: Job) -> int:
        """The prompt's last token is always computed."""
        if not self._most:
            return 0
        block_hashes = _block_hashes(job, (job.sequence.prompt_ids + job.sequence.generated_ids)[:-1])
        count = BLOCK * len(list(takewhile(self._blocks.__contains__, block_hashes)))
        self.add(job, [])
        return count

    def add(self, job: Job, new_ids: list[int]) -> None:
        if not self._most:
            return
        for block_hash in reversed(_block_hashes(job, job.sequence.prompt_ids + job.sequence.generated_ids + new_ids)):
            self._blocks[block_hash] = None
            self._blocks.move_to_end(block_hash)
        while len(self._blocks) > self._most:
            self._blocks.popitem(last=False)
