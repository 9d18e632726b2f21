"""What each of hvdnb's settings gains: `hvdnb.fit` beside clusters that lack one of them."""

import argparse
import contextlib
import io
from typing import Any

import links
from cases import CASES, SMALL
from rounds import compare

import hvdnb

COMMUNICATION = {
    "hvdnb": {},
    "fusion of 64MB": {"fusion_threshold": "64MB"},
    "MPI spins": {"env": "OMPI_MCA_mpi_yield_when_idle=0"},
    "Horovod polls": {"env": "HOROVOD_CYCLE_TIME=1"},
}
ACROSS_HOSTS = {"MPI yields": {"env": "OMPI_MCA_threads_pthreads_yield_strategy=sched_yield"}}
COMPUTATION = {
    "no oneDNN": {"env": "TF_ENABLE_ONEDNN_OPTS=0"},
    "no huge pages": {"env": "GLIBC_TUNABLES=glibc.malloc.hugetlb=0"},
}
# These run on the first cluster.
TRICKS = ("no direct calls", "no fused update")


def measure(variants: dict[str, Any], common: dict[str, Any], options: argparse.Namespace) -> None:
    ways = [*variants, *(() if options.hosts else TRICKS)]
    if options.only:
        ways = [way for way in ways if way in ("hvdnb", *options.only)]
    with contextlib.ExitStack() as cleanup:
        clusters = {
            name: cleanup.enter_context(hvdnb.Cluster(gpus="none", **common, **settings))
            for name, settings in variants.items()
            if name in ways
        }
        for model in options.models or (("wide-conv", "dense", "mlp") if options.hosts else SMALL):

            def turn(name: str, model: str = model) -> float:
                way = f"hvdnb.fit, {name}" if name in TRICKS else "hvdnb.fit"
                source = f"import on_hvdnb; on_hvdnb.turn({way!r}, {model!r})()"
                with contextlib.redirect_stderr(io.StringIO()):
                    return clusters.get(name, clusters["hvdnb"]).run(source)[0]

            table = compare(ways, turn, options.repeats)
            print(f"{model}, {options.repeats} rounds\n{table}\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--models", nargs="+", choices=CASES)
    parser.add_argument(
        "--only", nargs="+", choices=[*COMMUNICATION, *ACROSS_HOSTS, *COMPUTATION, *TRICKS]
    )
    options = links.parse(parser)
    variants = COMMUNICATION | (ACROSS_HOSTS if options.hosts else COMPUTATION)
    measure(variants, links.two_workers(options), options)


if __name__ == "__main__":
    main()
