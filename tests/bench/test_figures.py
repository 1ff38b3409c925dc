from deltaloom.bench.figures import Reading, summarize


def test_the_ratio_is_the_median_of_the_rounds_ratios_and_not_the_ratio_of_medians():
    (figure,) = summarize(Reading("speed", "tokens/s", *pair) for pair in [(10, 10), (20, 5), (30, 20)])
    assert (figure.ours, figure.peer, figure.ratio) == (20, 10, 1.5)
    assert [each.ratio for each in figure.rounds] == [1, 4, 1.5]


def test_a_ratio_above_one_is_in_our_favour_also_where_less_is_better():
    assert Reading("start", "s", 1, 2, lower_is_better=True).ratio == 2


def test_without_a_peer_there_is_no_ratio():
    first, second = summarize([Reading("a", "s", 1), Reading("b", "s", 5), Reading("a", "s", 3)])
    assert (first.ours, first.peer, first.ratio, second.ours) == (2, None, None, 5)
