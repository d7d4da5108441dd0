"""Without a GPU, Triton's kernels run on its interpreter, which has to be chosen before any test loads Triton."""

import os
import shutil
from importlib.metadata import version

if not shutil.which("nvidia-smi") or version("torch").endswith("+cpu") or os.environ.get("CUDA_VISIBLE_DEVICES") == "":
    os.environ["TRITON_INTERPRET"] = "1"
