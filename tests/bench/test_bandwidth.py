from deltaloom.bench.bandwidth import step_reads


def test_a_step_reads_each_matrix_once_and_more_besides_as_the_context_grows(tiny_checkpoint):
    short, long = step_reads(tiny_checkpoint, 1), step_reads(tiny_checkpoint, 1000)
    head = tiny_checkpoint.spec.vocab * tiny_checkpoint.spec.hidden
    assert head < short.weights == long.weights < short.total < long.total
