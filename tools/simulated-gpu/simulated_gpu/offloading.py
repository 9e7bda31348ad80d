"""A timed stand-in for the copying behind vLLM's `OffloadingConnector`. What is kept and evicted is up to vLLM."""

import time

from vllm.v1.kv_offload.base import CanonicalKVCaches, DevicePointers, LoadStoreSpec, OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec

from simulated_gpu.clock import Clock


class TimedCopier(OffloadingWorker):
    """Copies queue on a link for each direction, as on PCIe, and overlap with steps. No bytes move."""

    def __init__(self, seconds_per_block: float) -> None:
        self._seconds_per_block = seconds_per_block
        self._to_host, self._to_device = Clock(), Clock()
        self._copies: dict[int, tuple[float, TransferResult]] = {}
        """Each unreported copy, with the time when it ends."""

    def submit_store(self, job_id: int, device_ptrs: DevicePointers, dst_spec: LoadStoreSpec) -> bool:
        return self._submit(job_id, device_ptrs, self._to_host)

    def submit_load(
        self, job_id: int, src_spec: LoadStoreSpec, device_ptrs: DevicePointers, expedited: bool = False
    ) -> bool:
        return self._submit(job_id, device_ptrs, Clock() if expedited else self._to_device)

    def _submit(self, job_id: int, blocks: DevicePointers, link: Clock) -> bool:
        seconds = sum(blocks.group_block_counts) * self._seconds_per_block
        link.enqueue(seconds)
        self._copies[job_id] = link.busy_until, TransferResult(job_id, True, int(blocks.sizes.sum()), seconds)
        return True

    def get_finished(self) -> list[TransferResult]:
        now = time.monotonic()
        finished = [job_id for job_id, (ends_at, _) in self._copies.items() if ends_at <= now]
        return [self._copies.pop(job_id)[1] for job_id in finished]

    def wait(self, job_ids: set[int]) -> None:
        ends_at = max((self._copies[job_id][0] for job_id in job_ids & self._copies.keys()), default=0)
        time.sleep(max(0, ends_at - time.monotonic()))


class SimulatedOffloadingSpec(CPUOffloadingSpec):
    BLOCK_SIZE_ALIGNMENT = 1
    """Padding the tiny blocks to whole pages would make the tier's size in tokens depend on the block size."""

    def get_worker(self, kv_caches: CanonicalKVCaches) -> OffloadingWorker:
        return TimedCopier(self.extra_config["copy_ms"] / 1000 * self.tokens_per_block[0])
