"""Puts SGLang on the CPU, in this process and the ones that it starts."""

import os
import sys
from pathlib import Path

HERE = Path(__file__).parent

os.environ.update(SGLANG_USE_CPU_ENGINE="1", TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
os.environ.update(SGLANG_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", HF_HUB_DISABLE_TELEMETRY="1")
paths = [str(HERE / "site"), str(HERE.parents[2])]
sys.path[:0] = paths
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*paths, os.environ.get("PYTHONPATH")]))
