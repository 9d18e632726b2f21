"""A DDP model comes back after a death and a resize, and trains on as one process would."""

import pytest
from torch_programs import MODELS, PRELUDE, assert_as_one_process

import hvdnb

pytestmark = pytest.mark.slow


def test_ddp_survives_deaths_and_a_resize(capsys):
    with hvdnb.Cluster(workers=2, framework="torch") as cluster:
        cluster.run(PRELUDE + MODELS["ddp"])
        cluster.run("schedule = torch.optim.lr_scheduler.StepLR(optimizer, 99); own = x[r]")
        for victim, place, step in (0, "backward", 3), (1, "forward", 6):
            dies = f"r == {victim} and place == {place!r} and steps_of(optimizer) == {step}"
            with pytest.raises(hvdnb.ClusterError):
                cluster.run(f"train(model, optimizer, 99, lambda place: {dies} and os.abort())")
            cluster.recover()
            lost = [
                line.split()[:2] for line in capsys.readouterr().out.splitlines() if "LOST" in line
            ]
            assert lost == [["own", str(victim)]]
            assert_as_one_process(cluster, steps=step)
            cluster.run("own = x[r]")
        cluster.run("masked = make()[4]; masked.bias.register_hook(lambda g: 0 * g); None")
        cluster.resize(3)
        assert cluster.run("masked(torch.ones(16)).backward(); masked.bias.grad.item()") == [0] * 3
        cluster.run("train(model, optimizer, 9); schedule.step()")
        assert_as_one_process(cluster, steps=9)
        assert (
            cluster.run("model.module is net, schedule.optimizer is optimizer")
            == [(True, True)] * 3
        )
