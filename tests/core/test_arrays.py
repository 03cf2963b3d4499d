import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from nexus_trio.lowlevel import read_elements, write_elements


@given(array_shapes(min_dims=0, max_dims=4, max_side=6), st.data())
def test_runs_of_elements_agree_with_numpys_flat_iterator(shape, data):
    steps = [slice(None, None, data.draw(st.sampled_from([1, 2, -1]))) for _ in shape]
    axes = data.draw(st.permutations(range(len(shape))))
    ours, theirs = (np.arange(np.prod(shape, dtype=int)).reshape(shape) for _ in range(2))
    our_view, their_view = (whole[(*steps, ...)].transpose(axes) for whole in (ours, theirs))
    start = data.draw(st.integers(0, our_view.size - 1))
    stop = data.draw(st.integers(start, our_view.size))

    run = np.empty(stop - start, int)
    read_elements(our_view, start, run)
    assert np.array_equal(run, their_view.flat[start:stop])

    write_elements(our_view, start, -run - 1)
    their_view.flat[start:stop] = -run - 1
    assert np.array_equal(ours, theirs)
