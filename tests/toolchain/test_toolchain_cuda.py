"""Which CUDA a build takes. The toolkits are stand-ins with the files that are looked for."""

from dataclasses import asdict, replace

import pytest

from hvdnb import SetupError
from hvdnb.toolchain import plan, provision
from hvdnb.toolchain.choices import Choices
from hvdnb.toolchain.environment import installed_horovod
from hvdnb.toolchain.horovod.cuda import cuda_of_build


@pytest.fixture
def load_toolkit(tmp_path, monkeypatch):
    def load(major, minor):
        home = tmp_path / f"cuda-{major}.{minor}"
        files = dict.fromkeys(["include/crt/host_config.h", "include/nv/target"], "")
        files |= dict.fromkeys([f"lib64/libcudart.so.{major}", "lib64/libnccl.so.2"], "")
        files["include/cuda_runtime_api.h"] = f"#define CUDART_VERSION  {major}0{minor}0"
        files["include/nccl.h"] = (
            "#define NCCL_MAJOR 2\n#define NCCL_MINOR 30\n#define NCCL_PATCH 7"
        )
        for name, text in files.items():
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            (home / name).write_text(text)
        monkeypatch.setattr("hvdnb.toolchain.horovod.cuda._cuda_homes", lambda: [home])
        return home

    monkeypatch.setattr(plan, "installed_horovod", lambda: None)
    return load


def test_another_major_version_is_taken_only_when_asked_for(load_toolkit):
    load_toolkit(13, 0)
    assert plan.choose_recipe(Choices()).cuda is None
    assert plan.choose_recipe(Choices(gpu=True)).cuda.version == "13.0"


def test_a_start_keeps_the_toolkit_of_setup(load_toolkit, monkeypatch):
    load_toolkit(12, 4)
    built = plan.choose_recipe(Choices())
    horovod = replace(installed_horovod(), build={"key": built.key, "cuda": asdict(built.cuda)})
    monkeypatch.setattr(plan, "installed_horovod", lambda: horovod)
    load_toolkit(12, 9)
    assert plan.choose_recipe(Choices(gpu=True)).key == built.key
    assert plan.choose_recipe(Choices(gpu=True), finds_cuda_anew=True).cuda.version == "12.9"


def test_the_toolkit_of_a_build_that_used_nvcc_is_found(load_toolkit):
    home = load_toolkit(12, 4)
    record = {"nvcc": f"{home}/bin/nvcc", "nccl_include": f"{home}/include", "targets": ""}
    assert cuda_of_build(record).version == "12.4"


def test_only_an_unasked_nccl_build_gives_way_to_the_plain_one(load_toolkit, monkeypatch, tmp_path):
    def install(recipe, *_, force):
        if recipe.cuda:
            raise SetupError("no luck")
        return "the MPI"

    load_toolkit(12, 4)
    remembered, stages = [], []
    monkeypatch.setenv("HVDNB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(provision, "_install", install)
    monkeypatch.setattr(provision, "remember", remembered.append)
    with pytest.raises(SetupError, match="no luck"):
        provision.provision(Choices(gpu=True), print)
    assert provision.provision(Choices(), lambda stage, _: stages.append(stage)) == "the MPI"
    assert "The NCCL variant failed" in stages[0] and remembered[0].gpu is False
