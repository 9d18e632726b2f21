"""Decides, without changing anything, which MPI and which Horovod this environment should use."""

import os
from dataclasses import dataclass

from hvdnb.errors import SetupError
from hvdnb.toolchain.choices import Choices, remembered_choices
from hvdnb.toolchain.environment import Horovod, installed_horovod, installed_tensorflow
from hvdnb.toolchain.horovod.cuda import cuda_of_build, find_cuda, missing_cuda
from hvdnb.toolchain.horovod.proof import is_proved
from hvdnb.toolchain.horovod.recipe import Recipe, make_recipe
from hvdnb.toolchain.mpi.installation import Mpi, default_mpiexec, describe_mpi, mpiexec_linked_to


@dataclass(frozen=True)
class Candidate:
    """An installed Horovod that will do if it passes the proof with this MPI."""

    horovod: Horovod
    mpi: Mpi
    nccl: bool

    def is_proved(self) -> bool:
        return is_proved(self.horovod, self.mpi, nccl=self.nccl)


def with_remembered(asked: Choices) -> Choices:
    choices = asked.over(remembered_choices())
    if choices.mpiexec and not asked.mpiexec and not os.path.exists(choices.mpiexec):
        raise SetupError(
            f"{choices.mpiexec}, the MPI chosen for this environment, is gone. "
            "Choose another with `hvdnb setup --mpiexec PATH`."
        )
    return choices


def choose_mpi(choices: Choices, horovod: Horovod | None) -> Mpi:
    """A site's Horovod brings its own MPI, which need not be the default one."""
    mpiexec = choices.mpiexec
    if not mpiexec and horovod and horovod.is_provided and horovod.extension:
        mpiexec = mpiexec_linked_to(horovod.extension)
    return describe_mpi(mpiexec or default_mpiexec())


def find_candidate(choices: Choices, finds_cuda_anew: bool = False) -> Candidate | None:
    horovod = installed_horovod()
    if horovod is None:
        return None
    if horovod.is_provided:
        return Candidate(horovod, choose_mpi(choices, horovod), nccl=bool(choices.gpu))
    recipe = choose_recipe(choices, finds_cuda_anew)
    if horovod.extension and horovod.build.get("key") == recipe.key:
        return Candidate(horovod, recipe.mpi, nccl=recipe.cuda is not None)
    return None


def choose_recipe(choices: Choices, finds_cuda_anew: bool = False) -> Recipe:
    tensorflow, mpi = installed_tensorflow(), choose_mpi(choices, None)
    if choices.gpu and not tensorflow.supports_cuda():
        raise SetupError(
            "The NCCL variant of Horovod was asked for, but this TensorFlow has no CUDA support. "
            "Uninstall it and install the extra hvdnb[gpu], or run `hvdnb setup --cpu`."
        )
    if choices.gpu is False or not tensorflow.supports_cuda():
        return make_recipe(tensorflow, mpi, None)
    # A kernel often has other modules loaded than setup had. That is no reason to rebuild.
    horovod = installed_horovod()
    build = horovod.build if horovod else {}
    earlier = cuda_of_build(build.get("cuda"))
    if earlier and not finds_cuda_anew:
        recipe = make_recipe(tensorflow, mpi, earlier)
        if recipe.key == build.get("key"):
            return recipe
    cuda = find_cuda(tensorflow.cuda_major(), or_any=bool(choices.gpu)) or earlier
    if choices.gpu and cuda is None:
        raise missing_cuda()
    return make_recipe(tensorflow, mpi, cuda)
