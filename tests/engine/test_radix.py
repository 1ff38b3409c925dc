import random
from array import array

import pytest

from deltaloom.engine.radix import RadixTree, common_length


@pytest.mark.parametrize("seed", range(10))
def test_the_tree_agrees_with_a_plain_dictionary_and_ends_empty(seed):
    rng, tree, nodes = random.Random(seed), RadixTree(), {}

    def sequence():
        return tuple(rng.choices(range(2), k=rng.randint(1, 9)))

    for _ in range(300):
        if (key := sequence()) in nodes:
            tree.remove(nodes.pop(key))
        else:
            nodes[key] = tree.insert(array("i", key), key)
        probe = sequence()
        prefixes = sorted((key for key in nodes if probe[: len(key)] == key), key=len)
        shared = max((end for key in nodes for end in range(len(probe) + 1) if key[:end] == probe[:end]), default=0)
        assert tree.match(array("i", probe)) == (prefixes, shared)
    for above, key in tree.links():
        assert above == max((other for other in nodes if other == key[: len(other)] != key), key=len, default=None)
    for node in nodes.values():
        tree.remove(node)
    assert not tree.root.children


@pytest.mark.parametrize(
    ("a", "b", "length"), [([], [1], 0), ([1], [2], 0), ([1, 2], [1, 2, 3], 2), ([1, 2], [1, 3], 1)]
)
def test_common_length(a, b, length):
    assert common_length(array("i", a), array("i", b)) == length
