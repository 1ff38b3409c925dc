import numpy as np

from deltaloom.backends.step import Chunk
from deltaloom.formats.dtypes import MXFP4
from deltaloom.plan import kernels as op
from tests.backends.cases import stored
from tests.backends.harness import Net, on_cpu


def test_mxfp4_keeps_units_far_outside_the_range_of_f16():
    net, exponents = Net([[Chunk(0, 0, [0], [0])]]), np.arange(252)
    blocks = net.random.integers(256, size=(len(exponents), MXFP4.block_bytes), dtype=np.uint8)
    blocks[:, 0] = exponents
    table = stored(MXFP4, (1, len(blocks) * MXFP4.block), blocks)
    net(op.EMBED, "y", table=net.weight(table))
    np.testing.assert_allclose(net.run(on_cpu("host"))["y"][0, 0], table.array()[0], rtol=0, atol=1e-37)
