from deltaloom.chat.reply import Reply
from deltaloom.cli.terminal import speed_line
from deltaloom.engine.request import Timings, Usage


def test_the_speed_line_has_draft_counts_only_where_there_were_drafts():
    def line(**drafts):
        return speed_line(Reply("", "", [], [], "stop", Usage(10, 1001, **drafts), Timings(0, 1, 50)))

    assert line() == "prompt: 10 tokens at 10.0/s | answer: 1,001 tokens at 20.0/s"
    assert line(drafted_tokens=1200, accepted_tokens=700) == f"{line()} | drafts: 700 of 1,200 accepted"
