"""Sets up the environment before vLLM is imported, for this process and the ones that it starts."""

import os
import sys
from pathlib import Path

from tests.support.harness import GPU

HERE = Path(__file__).parent

os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0")
if not GPU:
    os.environ.update(CUDA_VISIBLE_DEVICES="", VLLM_CPU_OMP_THREADS_BIND="nobind", OMP_NUM_THREADS="1")
    paths = [str(HERE / "site"), str(HERE.parents[2])]
    sys.path[:0] = paths
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*paths, os.environ.get("PYTHONPATH")]))
