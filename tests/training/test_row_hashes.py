"""Equal rows have equal hashes however they are batched, and others have not."""

import numpy as np
import scipy.sparse
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as np_st

from hvdnb.training.data import arrays, hashing, sparse

TABLES = np_st.arrays(
    st.sampled_from(["uint8", "int32", "float32", "float64"]),
    np_st.array_shapes(min_dims=2, max_dims=2, max_side=9),
    elements=st.integers(0, 3),
)


@given(TABLES, st.sampled_from([np.asarray, scipy.sparse.csr_matrix]))
def test_hashes_are_equal_just_for_equal_rows(table, convert):
    hashes = hashing.hash_rows(convert(table))
    are_equal = (table[:, None] == table[None]).all(-1)
    assert np.array_equal(hashes[:, None] == hashes[None], are_equal)


@given(TABLES, st.integers(1, 5), st.randoms())
def test_the_digest_of_rows_ignores_their_order_and_batches(table, size, dice):
    order, in_batches = dice.sample(range(len(table)), len(table)), hashing.RowHashes()
    for start in range(0, len(table), size):
        in_batches.add((table[order[start : start + size]],))
    whole = hashing.RowHashes.of((table,)).rows
    assert hashing.unordered_digest(in_batches.rows) == hashing.unordered_digest(whole)
    assert hashing.unordered_digest(whole[1:]) != hashing.unordered_digest(whole)


@given(TABLES, st.data())
def test_rows_of_a_sparse_tensor_are_those_of_the_dense_one(table, data):
    rows = np.array(data.draw(st.lists(st.integers(0, len(table) - 1), min_size=1)))
    taken = arrays.take_rows(sparse.from_scipy(scipy.sparse.csr_matrix(table)), rows)
    assert np.array_equal(tf.sparse.to_dense(taken), table[rows])
