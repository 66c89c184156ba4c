"""Looking at the passes, and adding one."""

import runpy
from dataclasses import dataclass
from pathlib import Path

import pytest

import mixpass
from mixpass.cli import main
from mixpass.compiler.builder import Builder, replace
from mixpass.patterns.graph import Refusal, aten, operand
from tests import oracle

MODEL = "deepseek_v3"


@pytest.fixture(scope="module")
def fuse_swiglu():
    return runpy.run_path(str(Path(__file__).parents[2] / "examples/add_a_pass.py"))["fuse_swiglu"]


def silus(graph):
    return graph.find_nodes(op="call_function", target=aten.silu.default)


def test_each_pass_reports_its_matches_its_time_and_its_graph(tmp_path):
    (tmp_path / "graphs").mkdir()
    (tmp_path / "graphs/04_of_an_earlier_dump.txt").write_text("input_ids = placeholder()")
    report = mixpass.explain(oracle.shared_model(MODEL), dump=tmp_path / "graphs")
    by_name = {each.name: each for each in report.passes}
    counted = "fuse_latent_attention", "page_attention", "page_groups", "fuse_linears"
    assert [by_name[name].matches for name in counted] == [2, 2, 0, 4]
    assert all(each.seconds > 0 and each.name in str(report) for each in report.passes)
    assert [path.read_text()[:-1] for path in sorted(tmp_path.glob("graphs/*"))] == [p.graph for p in report.passes]
    stages = [by_name[name].graph for name in ("page_groups", "fuse_latent_attention", "page_attention")]
    assert [(each.count("= latent_attention("), each.count("= split_attention(")) for each in stages] == [
        (0, 0),
        (2, 0),
        (0, 2),
    ]
    assert not mixpass.explain(oracle.shared_model(MODEL)).passes
    with pytest.raises(mixpass.ConfigError, match="custom_passes"):
        mixpass.explain(oracle.shared_model(MODEL), passes=[Refusing("")])


def test_the_command(tmp_path, capsys):
    oracle.one_layer().save_pretrained(tmp_path)
    assert main(["explain", str(tmp_path), "--passes", "--dump", str(tmp_path / "graphs")]) == 0
    assert "route_linears" in capsys.readouterr().out and (tmp_path / "graphs/00_trace.txt").exists()


def test_the_example_pass_runs_and_keeps_the_answers(fuse_swiglu):
    fast = oracle.assert_generates_alike(oracle.shared_model(MODEL), custom_passes=[fuse_swiglu])
    assert [each.matches for each in mixpass.explain(fast, passes=True).passes if each.name == "fuse_swiglu"] == [3]
    for compiled, runs in (fast, True), (oracle.exact(oracle.shared_model(MODEL)), False):
        subgraphs = compiled.engine.runner.program.partition.subgraphs
        assert any("example.swiglu" in subgraph.code for subgraph in subgraphs) == runs


def rewriting_silu(target, *arguments):
    def rewrite(graph, context):
        build, node = Builder(graph), silus(graph)[0]
        with build.before(node):
            replace(node, build(target, operand(node), *arguments))
        return 1

    return rewrite


@dataclass
class Refusing:
    """Like any dataclass that is not frozen, it has no hash."""

    reason: str

    def __call__(self, graph, context):
        raise Refusal(silus(graph)[0], self.reason)


@pytest.mark.parametrize(
    ("custom", "error", "message"),
    [
        (rewriting_silu(aten.cumsum.default, 1), mixpass.UnsupportedModelError, "cumsum mixes tokens"),
        (rewriting_silu(aten.cos.default), mixpass.UnsupportedModelError, "on a probe.*custom_passes"),
        (Refusing("it is not to my taste"), mixpass.UnsupportedModelError, r"layers\.0\.mlp.*not to my taste"),
        (lambda graph, context: None, mixpass.ConfigError, "must return its number of matches"),
        ("fuse_swiglu", mixpass.ConfigError, "list of functions"),
    ],
)
def test_a_faulty_pass_gives_no_wrong_answer(custom, error, message, one_trace_for_each_model, monkeypatch):
    monkeypatch.setattr("mixpass.runtime.execution.runner.program_for", one_trace_for_each_model)
    with pytest.raises(error, match=message):
        oracle.exact(oracle.one_layer(), custom_passes=[custom])
