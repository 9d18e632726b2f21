"""One variable of an optimizer's state, which is either whole or this rank's part."""

from typing import Any

import tensorflow as tf

from hvdnb.training.gradients.sharded_update import rows


def _store(variable: Any, value: Any) -> None:
    """Unlike `assign`, this takes any shape, and so an empty value frees the memory."""
    tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)


class Slot:
    """Traced functions hold on to TensorFlow's variables, so both stay, and one is emptied."""

    def __init__(self, variable: Any) -> None:
        self._variable, self._shape = variable, tuple(variable.shape)
        self._whole, self._part = variable.value, None

    @property
    def is_split(self) -> bool:
        return self._variable.value is not self._whole

    def split(self) -> None:
        if self.is_split:
            return
        # A slice may share the memory of the whole.
        part = tf.raw_ops.DeepCopy(x=rows.own_part(self._whole, self._shape))
        if self._part is None:
            self._part = tf.Variable(part, trainable=False)
        _store(self._part, part)
        self._switch(self._part, self._whole)

    def join(self, keeps_whole: bool = True) -> None:
        """A collective."""
        part = self._part if self.is_split else rows.own_part(self._whole, self._shape)
        whole = rows.joined(tf.convert_to_tensor(part), self._shape)
        if keeps_whole:
            self._become(whole)

    def reset(self) -> None:
        """Makes it whole without the other ranks, if it has its first value: one number."""
        if self.is_split:
            self._become(tf.fill(self._shape, tf.reshape(self._part, [-1])[0]))

    def _become(self, whole: Any) -> None:
        if self.is_split:
            _store(self._whole, whole)
            self._switch(self._whole, self._part)

    def _switch(self, used: Any, emptied: Any) -> None:
        shape = tuple(used.shape)
        vars(self._variable).update(_value=used, _shape=shape, _ndim=len(shape))
        _store(emptied, tf.zeros([0], emptied.dtype))
