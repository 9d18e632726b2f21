"""Pulled attributes, `%%hvd --local` and the globals of pushed functions, in a real kernel."""

import pytest
from support import Kernel

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def kernel(tmp_path_factory, private_registry):
    kernel = Kernel(tmp_path_factory.mktemp("notebook"))
    kernel.ok("%hvd start -n 2")
    kernel.ok("%%hvd\nfrom types import SimpleNamespace as Box\nbox = Box(inner=Box(rank=hvd.rank()), rows=[hvd.rank()])")  # fmt: skip
    yield kernel
    kernel.close()


def test_an_attribute_is_bound_under_its_last_name(kernel):
    assert kernel.ok("%hvd pull box.inner.rank --all\n%hvd gather box.rows\nprint(rank, rows)").text == "[0, 1] [0, 1]\n"  # fmt: skip
    kernel.ok("%%hvd -r 1 -o box.inner\npass")
    assert kernel.value("inner.rank, 'box' in globals()") == "1 False"


@pytest.mark.parametrize(
    ("source", "remedy"),
    [
        ("%hvd pull box.iner", "box has no attribute 'iner' on the workers. Did you mean inner?"),
        ("%hvd pull box.rows rows", "would both be bound to rows"),
        ("%hvd pull box..rows", "not a variable's name"),
        ("%hvd push box.rows", "not a variable's name"),
        ("%%hvd --local --scale 1,2\n1", "cannot take --local"),
        ("%%hvd --local\nimport asyncio\nawait asyncio.sleep(0)", "cannot run `await`"),
        ("%%hvd --local\nhvd.rank()", "This failed in the notebook (--local)"),
    ],
)
def test_a_mistake_is_named(kernel, source, remedy):
    assert remedy in kernel.run(source).error


def test_a_local_cell_runs_once_on_each_side(kernel):
    kernel.ok("count = 1")
    kernel.ok("%%hvd --local -i count -o place\nimport os\ncount += 1\nplace = os.environ.get('RANK')")  # fmt: skip
    assert kernel.value("count, place") == "2 0"
    kernel.ok("%%hvd --local --background\ncount += 1")
    assert kernel.ok("%hvd wait\n%hvd pull count --all\nprint(count)").text.endswith("[3, 3]\n")


def test_a_cell_that_fails_on_the_workers_does_not_run_in_the_notebook(kernel):
    assert "ZeroDivisionError" in kernel.run("%%hvd --local\nreached = True\n1 / 0").error
    assert kernel.value("'reached' in globals()") == "False"


def test_a_pushed_function_says_when_it_has_its_own_global(kernel):
    kernel.ok("LR = 0.1\ndef rate(): return LR\ndef get_lr(): return rate()")
    assert kernel.ok("%%hvd -i get_lr\nprint(get_lr())").text == "0.1\n"
    assert kernel.ok("%%hvd -i get_lr,rate,LR\nprint(get_lr())").text == "0.1\n"
    said = kernel.ok("%%hvd -i get_lr\nfor LR in [1, 2]: print(get_lr())").text
    assert said.count("get_lr brought its own LR from the notebook") == 1
    assert kernel.ok("%%hvd\nprint(get_lr())").text == "0.1\n"


def test_a_model_from_a_pushed_builder_comes_back_with_the_notebooks_class(kernel):
    kernel.ok("""
import keras, numpy as np
class Scale(keras.layers.Layer):
    def call(self, x): return x * 2
def build_model(): return keras.Sequential([keras.Input((1,)), Scale()])""")
    kernel.ok("%%hvd -i build_model -o model\nmodel = build_model()")
    assert kernel.value("type(model.layers[0]) is Scale") == "True"
    kernel.ok("%%hvd -o model\nimport keras\nclass Scale(keras.layers.Layer):\n    def call(self, x): return x * 7\nmodel = keras.Sequential([Scale()])")  # fmt: skip
    assert kernel.value("int(model(np.ones((1, 1)))[0, 0]), int(Scale()(np.ones(())))") == "7 2"
