"""Made the folder 0.1.0, with that release (commit b360a4e) on PYTHONPATH and its docs as argument.

Its files stand for what users have on disk, so never make them again with a later hvdnb.
"""

import json
import re
import sys
import tempfile
from pathlib import Path

import nbformat
from hvdnb.notebook import parsers
from hvdnb.server import routes
from hvdnb.spec import ClusterSpec
from PIL import Image
from released_interface import interface

from hvdnb.cli.main import main
from hvdnb.client.registry import ProcessId, Record

CELLS = [
    "%load_ext hvdnb\n%hvd start -n 2 --gpus none --env GREETING=hello",
    "import numpy as np\nx = np.arange(16.0)[:, None] / 16\n%hvd push x",
    """%%hvd -o model,said
import os, keras
model = keras.Sequential([keras.layers.Dense(1, kernel_initializer="zeros", use_bias=False)])
model.compile(keras.optimizers.SGD(0.5), "mse")
hvdnb.fit(model, x, 3 * x, batch_size=8)
said = os.environ["GREETING"], hvd.size()""",
    "print(*said, f'{model.get_weights()[0].item():.4f}')",
]

if __name__ == "__main__":
    folder, manual = Path(__file__).with_name("0.1.0"), Path(sys.argv[1])
    folder.mkdir()
    text = "".join(page.read_text() for page in manual.glob("*.md"))
    found = interface(parsers, routes) | {"variables": sorted(set(re.findall(r"HVDNB_\w+", text)))}
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in found.items())
    (folder / "interface.json").write_text(f"{{\n{lines}\n}}\n")
    profile = re.search(r"(?s)```toml\n(.*?)```", (manual / "clusters.md").read_text())[1]
    (folder / "hvdnb.toml").write_text(profile)
    options = {"workers": 2, "keep": True, "name": "night", "idle_timeout": "30m", "env": ["A=b"]}
    spec = ClusterSpec.from_options(options)
    Record(folder, "night", "login", 1798190000.0, ProcessId(1234, 5678), spec).save()
    with tempfile.TemporaryDirectory() as scratch:
        notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS)))
        nbformat.write(notebook, f"{scratch}/train.ipynb")
        assert main(["export", f"{scratch}/train.ipynb", "-o", f"{folder}/train.py"]) == 0
        for name, grey in ("dark", 0), ("light", 255):
            Path(scratch, "train", name).mkdir(parents=True)
            for number in range(2):
                Image.new("RGB", (8, 8), (grey,) * 3).save(f"{scratch}/train/{name}/{number}.jpg")
        assert main(["tfrecords", f"{scratch}/train", f"{folder}/records", "--shards", "2"]) == 0
