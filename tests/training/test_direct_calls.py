import tensorflow as tf

from hvdnb.training.step.direct_calls import DirectCalls


def test_repeated_and_changing_arguments_give_what_the_function_gives():
    total = tf.Variable(0.0)

    def step(batch, weight):
        inputs = batch if isinstance(batch, dict) else dict(zip("ab", batch, strict=True))
        total.assign_add(1.0)
        return {"value": tf.reduce_sum(inputs["a"] - 2 * inputs.get("b", 7.0)) * weight}

    one, two, short = tf.ones(3), tf.fill([3], 2.0), tf.ones(2)
    batches = [(one, two), {"b": one, "a": two}, {"a": two, "c": one}, (short, short)]
    calls = [(b, w) for b in batches for w in (*map(tf.constant, (1.0, 2.0, 3.0)), 4.0, 5.0)]
    direct = DirectCalls(tf.function(step))
    found = [float(direct(*call)["value"]) for call in calls]
    assert float(total) == len(calls)
    assert found == [float(step(*call)["value"]) for call in calls]
