"""Whether hvdnb's settings ever lose: each model at small batches, with them and without."""

import argparse
import contextlib
import io
from statistics import median

from cases import CASES

import hvdnb
from hvdnb.config.values import format_table

# What TensorFlow and glibc do by themselves, on a CPU for which TensorFlow leaves oneDNN off.
DEFAULTS = ["TF_ENABLE_ONEDNN_OPTS=0", "GLIBC_TUNABLES=glibc.malloc.hugetlb=0"]


def times_as_long(clusters: list[hvdnb.Cluster], source: str, repeats: int) -> float:
    with contextlib.redirect_stderr(io.StringIO()):
        rates = [[cluster.run(source)[0] for cluster in clusters] for _ in range(repeats)]
    return median(defaults / ours for ours, defaults in rates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--sizes", nargs="+", type=int, default=[1, 2, 8])
    parser.add_argument("--avx2", action="store_true", help="as on a CPU without AVX-512")
    options = parser.parse_args()
    columns = [(task, size) for task in ("fit", "predict") for size in options.sizes]
    rows = [("times as long", *(f"{task} {size}" for task, size in columns))]
    with contextlib.ExitStack() as cleanup:
        clusters = [
            cleanup.enter_context(hvdnb.Cluster(workers=2, gpus="none", env=env))
            for env in (["ONEDNN_MAX_CPU_ISA=AVX2"] * options.avx2, DEFAULTS)
        ]
        for model in options.models:
            sources = (
                f"import on_hvdnb; on_hvdnb.at_batch_size({model!r}, {size})[{task!r}]()"
                for task, size in columns
            )
            ratios = [times_as_long(clusters, source, options.repeats) for source in sources]
            rows.append((model, *(f"{ratio:.2f}" for ratio in ratios)))
    print(format_table(rows))


if __name__ == "__main__":
    main()
