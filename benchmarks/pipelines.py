"""Image pipelines that are bound by decoding: two workers, one worker, and sharding by hand."""

import argparse
import contextlib
import io
import os
import tempfile
from pathlib import Path

import links
import numpy as np
from cases import FOLDER_VARIABLE, IMAGES, PIPELINES
from contestants import Baseline
from PIL import Image
from rounds import compare

import hvdnb

WAYS = ("2 workers", "1 worker on one core", "2 workers, sharded by hand", "one process")


def write_images(folder: Path) -> None:
    """Smooth JPEGs of 500x375, in two halves, and the same in 8 TFRecord files."""
    import tensorflow as tf

    random = np.random.default_rng(0)
    writers = [tf.io.TFRecordWriter(str(folder / f"{number}.tfrecord")) for number in range(8)]
    for number in range(IMAGES):
        path = folder / "images" / "0" / str(number % 2) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        coarse = Image.fromarray(random.integers(0, 256, (60, 80, 3), np.uint8))
        coarse.resize((500, 375)).save(path, quality=90)
        writers[number % 8].write(path.read_bytes())
    for writer in writers:
        writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--pipelines", nargs="+", choices=PIPELINES, default=PIPELINES)
    options = links.parse(parser)
    with contextlib.ExitStack() as cleanup:
        folder = os.environ[FOLDER_VARIABLE] = cleanup.enter_context(tempfile.TemporaryDirectory())
        write_images(Path(folder))
        common = {"gpus": "none", "env": f"{FOLDER_VARIABLE}={folder}"}
        two = cleanup.enter_context(hvdnb.Cluster(**links.two_workers(options), **common))
        cores = two.run("import os; sorted(os.sched_getaffinity(0))")
        with links.confined_to(cores[0]):
            one = cleanup.enter_context(hvdnb.Cluster(workers=1, **common))
        process = Baseline("one", cores, cleanup)
        for name in options.pipelines:

            def turn(way: str, name: str = name) -> float:
                if way == "one process":
                    return process.turn("pipeline", name)
                part = ", hvd.rank(), 2" * ("by hand" in way)
                source = f"import image_pipelines as p; p.turn({name!r}, hvdnb.fit{part})()"
                with contextlib.redirect_stderr(io.StringIO()):
                    return (two if way.startswith("2") else one).run(source)[0]

            table = compare(WAYS, turn, options.repeats)
            print(f"{name}, {options.repeats} rounds\n{table}\n", flush=True)


if __name__ == "__main__":
    main()
