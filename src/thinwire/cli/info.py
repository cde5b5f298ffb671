"""`thinwire info`: what to check first, and to paste into a bug report."""

import platform

import torch
import torch.distributed as dist

from thinwire import __version__
from thinwire.kernels import Kernels, available_kernels


def info() -> None:
    kernels = available_kernels()
    gpus = [f"cuda:{i} ({torch.cuda.get_device_name(i)})" for i in range(torch.cuda.device_count())]
    gpus += ["mps"] * torch.backends.mps.is_available()
    facts = {
        "thinwire": __version__,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": torch.__version__,
        "devices": ", ".join([f"cpu ({torch.get_num_threads()} threads)", *gpus]),
        "backends": ", ".join(name for name in ("gloo", "nccl") if dist.is_backend_available(name)),
        "kernel": kernels[0] + ("" if kernels[1:] else " (for the C kernels, reinstall with GCC or Clang)"),
        "available kernels": ", ".join(kernels),
    }
    if gpus:
        facts["kernel on GPUs"] = Kernels().name_for([torch.empty(0, device=gpus[0].split()[0])])
    for name, value in facts.items():
        print(f"{name + ':':19}{value}")
