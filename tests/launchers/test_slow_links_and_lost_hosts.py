"""Two ssh hosts whose link is slow, or goes down."""

import pytest
from support import long
from testbed.hosts import NODES

pytestmark = pytest.mark.system


@pytest.fixture
def slow_link(hosts):
    def limit(rate):
        for name in NODES:
            hosts.limit_rate(name, rate)

    yield limit
    for name in NODES:
        hosts.lift_limit(name)


@pytest.mark.long
@pytest.mark.parametrize("width", [1500, 4096])
def test_bytes_on_the_move_are_no_stall(notebook, ssh, slow_link, width):
    notebook.ok(f"%hvd start -H node1:1,node2:1 --restart-after 4s {ssh}")
    notebook.ok(f"""%%hvd
import keras, numpy as np, tensorflow as tf
keras.utils.set_random_seed(0)
model = keras.Sequential([keras.Input(({width},)), *(keras.layers.Dense({width}) for _ in "ab")])
model.compile("sgd", "mse")
x = np.random.rand(8, {width})
""")
    slow_link("20mbit")
    notebook.ok("%%hvd\nhvdnb.fit(model, x, x, batch_size=4); hvdnb.check_sync(model)")
    assert notebook.on_workers("int(model.optimizer.iterations)") == [1, 1]

    stall = notebook.run("%%hvd\nif hvd.rank(): hvd.allreduce(tf.ones(1))")
    assert "out of step" in stall.error

    # Nor does an interrupt's deadline run out while they move.
    stopped = notebook.run("%%hvd\nhvd.allreduce(tf.ones(6 * 10**6))", interrupt_after=1)
    assert "a transfer between the hosts is under way" in stopped.text
    assert "keep their variables" in stopped.error


@pytest.mark.parametrize("lost", ["node1", long("node2")])
def test_the_others_variables_outlast_a_lost_host(notebook, hosts, ssh, lost):
    """The first host is the one with MPI's launcher."""
    notebook.ok(f"%hvd start -H node1:1,node2:1 --framework none {ssh}")
    notebook.ok("%%hvd\nimport numpy as np\nr, x = hvd.rank(), np.arange(10**6)")
    notebook.ok("%%hvd --background\nwhile True: hvd.allgather_object(x[:1000])")
    for process in hosts.processes(lost):
        process.kill()
    assert f"Contact with {lost} was lost" in notebook.run("%hvd wait").error
    notebook.ok("%hvd recover")
    assert notebook.on_workers("r, int(x[-1])") == [(0, 999_999), (1, 999_999)]
