import json

import torch

from benchmarks import loss as benchmark
from tests.loss.reference import assert_gradients_match


def test_the_smoke_run_gives_json_a_table_and_a_chart(tmp_path, capsys):
    benchmark.main(["--smoke", "--json", "--chart", str(tmp_path / "chart.svg")])
    report = json.loads(capsys.readouterr().out)
    assert report["shapes"][0]["ms"].keys() >= {"products", "rlft", "trl", "liger_chunked"}
    assert report["errors"]["rlft"]["logprobs"] * 100 < report["errors"]["trl"]["logprobs"]
    assert report["shapes"][0]["name"] in benchmark.table(report)
    assert "<svg" in (tmp_path / "chart.svg").read_text()


def test_every_contender_computes_the_same_gradients():
    work = benchmark.Work(benchmark.SMOKE_SHAPES[0])
    _, hidden, weight = work.float64()
    for step in work.rlft(), work.trl():
        assert_gradients_match(step()[1:], [hidden, weight], 0.05)
    for step in work.liger_chunked(), *([work.liger_triton()] if torch.cuda.is_available() else []):
        assert_gradients_match(step()[1:], [weight], 0.05)
    assert sum(benchmark.RAGGED.lengths()) == 15_014 and max(benchmark.RAGGED.lengths()) == 1024
