"""The worker, which answers the calls that vLLM's engine core makes to a device."""

from pathlib import Path

import torch
from vllm.distributed.kv_transfer import ensure_kv_transfer_shutdown, get_kv_transfer_group, has_kv_transfer_group
from vllm.lora.request import LoRARequest
from vllm.tasks import SupportedTask
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheLayerConfig
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from simulated_gpu import kv_cache
from simulated_gpu.batch import Batch
from simulated_gpu.clock import Clock, TimedOutput
from simulated_gpu.lora import Adapter
from simulated_gpu.made_up import MadeUpModel
from simulated_gpu.pooling import pooling_task
from simulated_gpu.real import RealModel
from simulated_gpu.scripted import ScriptedModel
from simulated_gpu.settings import read_settings


class SimulatedWorker(WorkerBase):
    def init_device(self) -> None:
        # vLLM calls both when it shuts down, and they raise without an accelerator.
        torch.accelerator.empty_cache = torch.accelerator.empty_host_cache = lambda: None
        self._settings = read_settings(self.vllm_config)
        self._clock = Clock()
        self._adapters: dict[int, Adapter] = {}
        self._pools = self.model_config.runner_type == "pooling"

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        model: MadeUpModel | RealModel
        if self._settings.real_logits and not self._pools:
            model = RealModel(self.vllm_config, self._adapters)
        elif self._settings.script:
            model = ScriptedModel(self.model_config, Path(self._settings.script))
        else:
            model = MadeUpModel(self.model_config)
        self._batch = Batch(self.model_config, model)

    def get_supported_tasks(self) -> tuple[SupportedTask, ...]:
        return (pooling_task(self.model_config) if self._pools else "generate",)

    def get_kv_cache_layer_configs(self) -> dict[str, KVCacheLayerConfig]:
        return kv_cache.layers(self.vllm_config)

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return ["LBHNC"]

    def determine_available_memory(self) -> int:
        return kv_cache.bytes_for(self.vllm_config, self._settings.kv_tokens)

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        self._connector = kv_cache.connect(self.vllm_config, kv_cache_config, self.distributed_init_method)

    def get_kv_connector_handshake_metadata(self) -> dict[tuple[int, int], object] | None:
        metadata = get_kv_transfer_group().get_handshake_metadata() if has_kv_transfer_group() else None
        return None if metadata is None else {(0, 0): metadata}

    def compile_or_warm_up_model(self) -> CompilationTimes:
        return CompilationTimes(0, 0)

    def execute_model(self, scheduler_output: SchedulerOutput) -> ModelRunnerOutput | TimedOutput | None:
        work = self._batch.begin(scheduler_output)
        if not scheduler_output.total_num_scheduled_tokens:
            return self._connector.no_forward(scheduler_output)
        for request in scheduler_output.scheduled_new_reqs:
            if request.lora_request and request.lora_request.lora_int_id not in self._adapters:
                self.add_lora(request.lora_request)
        self._clock.enqueue(self._settings.step_seconds(work))
        self._connector.pre_forward(scheduler_output)
        self._connector.finish_forward()
        self._transfers = self._connector.post_forward(scheduler_output.finished_req_ids)
        return self._timed(self._batch.pool()) if self._pools else None

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> TimedOutput:
        return self._timed(self._batch.sample(grammar_output))

    def _timed(self, output: ModelRunnerOutput) -> TimedOutput:
        output.kv_connector_output = self._transfers
        return TimedOutput(output, self._clock.busy_until)

    def add_lora(self, lora_request: LoRARequest) -> bool:
        self._adapters[lora_request.lora_int_id] = Adapter(lora_request, self.vllm_config)
        return True

    def remove_lora(self, lora_id: int) -> bool:
        return self._adapters.pop(lora_id, None) is not None

    def list_loras(self) -> set[int]:
        return set(self._adapters)

    def probe_forward(self) -> str | None:
        return None

    def reset_encoder_cache(self) -> None:
        """The simulated device has no encoder cache."""

    def update_max_model_len(self, max_model_len: int) -> None:
        self.model_config.max_model_len = max_model_len

    def shutdown(self) -> None:
        ensure_kv_transfer_shutdown()
