"""KV connectors, for tests in which pages leave the cache and come back."""

import contextlib
import ctypes
from unittest import mock

import torch
from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec

from tests.integrations.vllm.harness import DECODE_GRAPHS, layers
from tests.support.harness import GPU


class _HostCopies(OffloadingWorker):
    """In place of vLLM's CUDA copies, for one group of layers. What to copy is still for vLLM to say."""

    def __init__(self):
        self._kept, self._done = {}, []

    def submit_store(self, job_id, device_ptrs, dst_spec):
        for place, address, size in self._copies(job_id, device_ptrs, dst_spec):
            self._kept[place] = ctypes.string_at(address, size)
        return True

    def submit_load(self, job_id, src_spec, device_ptrs, expedited=False):
        for place, address, size in self._copies(job_id, device_ptrs, src_spec):
            ctypes.memmove(address, self._kept[place], size)
        return True

    def get_finished(self):
        done, self._done = self._done, []
        return done

    def wait(self, job_ids):
        pass

    def _copies(self, job_id, pointers, host):
        self._done.append(TransferResult(job_id, True))
        (tensors,) = pointers.group_data_ref_counts
        places = [(tensor, chunk) for tensor in range(tensors) for chunk in host.chunk_ids.tolist()]
        return zip(places, pointers.ptrs.tolist(), pointers.sizes.tolist(), strict=True)


@contextlib.contextmanager
def connected(name, folder):
    """Yields an engine's options."""
    extra = {"shared_storage_path": str(folder), "cpu_bytes_to_use": 16 << 20}
    connector = {"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": extra}
    stand_in = mock.patch.object(CPUOffloadingSpec, "get_worker", return_value=_HostCopies())
    with contextlib.nullcontext() if GPU else stand_in:
        yield {"kv_transfer_config": connector, "max_num_batched_tokens": 512, **DECODE_GRAPHS}


@torch.inference_mode()
def forget_pages(llm):
    """Let the connector finish storing, and then leave nothing in the cache."""
    core = llm.llm_engine.engine_core.engine_core
    while core.scheduler.has_requests():
        llm.llm_engine.step()
    assert llm.reset_prefix_cache()
    for layer in layers(llm):
        layer.kv_cache.untyped_storage().fill_(0)
    if GPU:  # loads have a stream of their own
        torch.cuda.synchronize()
