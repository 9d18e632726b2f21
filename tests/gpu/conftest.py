import pytest
from core_build import build_core
from gpu_support import REAL_MASK
from sandbox import cuda_12_wheels

from hvdnb.toolchain.horovod.cuda import cuda_of_build


@pytest.fixture(scope="session")
def cuda_12():
    wheels = cuda_12_wheels() / "nvidia"
    return cuda_of_build({"home": wheels / "cuda_runtime", "nccl_include": wheels / "nccl/include"})


@pytest.fixture(scope="session")
def stand_in_core(cuda_12):
    return build_core(cuda_12, stands_in=True)


@pytest.fixture(scope="module")
def real_gpus():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("CUDA_VISIBLE_DEVICES")
        if REAL_MASK is not None:
            patch.setenv("CUDA_VISIBLE_DEVICES", REAL_MASK)
        yield
