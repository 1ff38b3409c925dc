import json
from dataclasses import replace
from html.parser import HTMLParser
from itertools import combinations
from pathlib import Path

import pytest

from deltaloom.progress import silent
from deltaloom.report import charts, flow
from deltaloom.report.limits import Limits
from deltaloom.report.page import page
from deltaloom.report.plan import report_plan
from deltaloom.report.profile import report_profile

NAME = "</title><script>alert(1)</script><img src=x onerror='1'>\"&amp;"
LIMITS = Limits(50e9, 2000e9, 500e9)


class Parsed(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= dict(attributes).keys()

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(scope="module")
def report():
    return report_plan("demo", {"device": "cpu", "context": 256})


def test_names_from_a_file_or_a_driver_stay_text_and_nothing_is_fetched(report):
    profile = replace(report_profile("demo", {"device": "cpu"}, 8, 2, silent), hardware=NAME)
    text = page(replace(report, model=NAME), LIMITS, profile)
    parsed = Parsed(text)
    assert NAME in parsed.texts and "Time in verify" in parsed.texts and "Roofline" in parsed.texts
    assert not parsed.tags & {"script", "img", "link"} and not parsed.attributes & {"src", "href", "onerror"}
    assert "url(" not in text and "@import" not in text


def test_a_page_with_no_limits_has_all_but_the_roofline(report):
    texts = Parsed(page(report, None)).texts
    assert {"Memory map", "Gated DeltaNet layer", "Attention layer"} <= set(texts) and "Roofline" not in texts


def test_a_config_of_the_shortest_context_has_a_page(tmp_path):
    config = json.loads((Path(__file__).parents[1] / "data" / "tiny-hybrid" / "config.json").read_text())
    config.get("text_config", config)["max_position_embeddings"] = 1
    (path := tmp_path / "config.json").write_text(json.dumps(config))
    assert "this plan" in Parsed(page(report_plan(str(path), {"device": "cpu"}), LIMITS)).texts


def test_no_two_buffers_of_the_map_share_memory_at_one_time(device):
    boxes = charts.memory_map(report_plan("demo", {"device": device, "context": 256})).boxes
    assert len(boxes) > 10
    for a, b in combinations(boxes, 2):
        assert a.right <= b.left or b.right <= a.left or a.high <= b.low or b.high <= a.low


def test_no_node_of_a_diagram_lies_on_another_or_on_an_edge(report):
    diagrams = flow.flows(report.network)
    assert [diagram.layers for diagram in diagrams] == [[0, 1, 2], [3]]
    for nodes in (diagram.nodes for diagram in diagrams):
        places = {(node.column, node.rank) for node in nodes}
        passed = {(a.column, rank) for b in nodes for a in b.inputs for rank in range(a.rank + 1, b.rank)}
        assert len(places) == len(nodes) and passed and not places & passed
