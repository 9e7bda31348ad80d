"""The platform class, which describes the simulated device to vLLM."""

from typing import TYPE_CHECKING, Any

import torch
from vllm.platforms.interface import Platform, PlatformEnum

from simulated_gpu.settings import Settings, read_settings

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class SimulatedPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = "cpu"  # Process groups use this name as a torch device.
    device_type = "cpu"
    dist_backend = "gloo"
    ray_device_key = "GPU"

    # vLLM picks its default batch sizes by the card's name and memory.
    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "Simulated H100 80GB"

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return 80 * 2**30

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def import_kernels(cls) -> None:
        """The wheel's kernels need CUDA, and none is ever called."""

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        """There is only one device, so there is nothing to select."""

    @classmethod
    def get_attn_backend_cls(cls, *args: Any, **kwargs: Any) -> str:
        """Only KV connectors use the backend, to learn the shape of the cache."""
        return "vllm.v1.attention.backends.cpu_attn.CPUAttentionBackend"

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        settings = read_settings(vllm_config)  # A wrong setting fails here, before the engine core starts.
        if vllm_config.parallel_config.world_size > 1 or vllm_config.speculative_config:
            raise ValueError("The simulated GPU is one device, without speculative decoding.")
        vllm_config.parallel_config.worker_cls = "simulated_gpu.worker.SimulatedWorker"
        _stand_in_for_copying(vllm_config, settings)


def _stand_in_for_copying(config: "VllmConfig", settings: Settings) -> None:
    """Name the stand-in to `OffloadingConnector`. vLLM turns `kv_offloading_size` into that connector only later."""
    from vllm.config import KVTransferConfig  # `vllm.config` imports the platform.

    if config.cache_config.kv_offloading_size is not None:
        config.kv_transfer_config = config.kv_transfer_config or KVTransferConfig()
    if (transfer := config.kv_transfer_config) and transfer.kv_connector in (None, "OffloadingConnector"):
        stand_in = {"spec_name": "SimulatedOffloadingSpec", "spec_module_path": "simulated_gpu.offloading"}
        transfer.kv_connector_extra_config |= stand_in | {"copy_ms": settings.copy_ms}
