"""Finds the GPUs that this agent may use, and the variables that confine a task to some of them."""

import itertools
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path

_HIP, _CUDA, _ROCR = "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
# From the top layer down. On AMD, ids in the first two variables index the devices that the last leaves visible.
GPU_VARIABLES = (_HIP, _CUDA, _ROCR)
_DEVICE = re.compile(r"\d+|(GPU|MIG)-\S+")


def find_gpus(
    environment: Mapping[str, str], root: Path, ask: Callable[..., str]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The GPUs' ids, and the variables that take those ids. `ask` runs a tool, and `root` holds /sys and /dev.

    Only the top layer that is set gets narrowed: the same id in two layers would select twice, and leave no GPU.
    """
    if present := [name for name in GPU_VARIABLES if name in environment]:
        names = [name.strip() for name in environment[present[0]].split(",")]
        # HIP takes CUDA's variable as another name for its own, so the two must agree.
        variables = tuple(name for name in present if name != _ROCR) or (_ROCR,)
    # UUIDs, because nvidia-smi and CUDA may number the same devices differently.
    elif names := ask("nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader").split():
        variables = (_CUDA,)
    else:
        names, variables = [str(number) for number in range(_count_amd_gpus(root))], (_ROCR,)
    # CUDA ignores everything from the first invalid entry on.
    return tuple(dict.fromkeys(itertools.takewhile(_DEVICE.fullmatch, names))), variables


def _count_amd_gpus(root: Path) -> int:
    """The kernel's compute driver lists processors too, and GPUs that a container or a job may not open."""
    count = 0
    for path in root.glob("sys/class/kfd/kfd/topology/nodes/*/properties"):
        try:
            properties = dict(re.findall(r"(\w+) (\d+)", path.read_text()))
        except OSError:
            continue
        device = root / f"dev/dri/renderD{properties.get('drm_render_minor')}"
        count += properties.get("simd_count", "0") != "0" and os.access(device, os.R_OK | os.W_OK)
    return count
