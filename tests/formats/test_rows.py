import numpy as np

from deltaloom.formats.rows import stacked, unwoven
from deltaloom.formats.tensor import Tensor


def test_any_range_of_rows_of_a_view_reads_just_those_rows():
    values, asked = np.arange(24.0).reshape(12, 2), []
    whole = Tensor.of("m", values)
    watched = Tensor("m", whole.dtype, whole.shape, lambda *span: asked.extend(range(*span)) or whole.read(*span))
    first, second = unwoven(watched, [1, 3])
    view, order = stacked([second, first]), [1, 2, 3, 5, 6, 7, 9, 10, 11, 0, 4, 8]
    assert (first.shape, second.shape, view.shape, asked) == ((3, 2), (9, 2), (12, 2), [])
    for start in range(13):
        for stop in range(start, 13):
            asked.clear()
            np.testing.assert_array_equal(view.floats(start, stop), values[order[start:stop]])
            assert asked == order[start:stop]
