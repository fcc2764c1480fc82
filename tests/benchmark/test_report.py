import json
from pathlib import Path

from bench import report

STORED = Path(__file__).with_name("results_e4c76ab.json")


def cells(table):
    header, _, *body = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
    return {(row[0], heading): cell for row in body for heading, cell in zip(header, row, strict=True)}


def test_a_results_file_of_commit_e4c76ab_opens_whole(tmp_path):
    run = json.loads(STORED.read_text(encoding="utf-8"))
    assert cells(report.table(run)).items() >= cells(STORED.with_suffix(".md").read_text(encoding="utf-8")).items()
    assert [result for row in report.rows(run) for result in row.results] == run["results"]
    report.chart(run, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_a_peers_fastest_form_counts_and_only_our_default():
    def result(contender, label, **outcome):
        common = {"workload": "w", "rate": 1, "unit": "GB/s", "bytes": 0, "compile_seconds": 1}
        return common | {"contender": contender, "label": label} | outcome

    results = [
        result("pallas_attn", "", ms=2),
        result("pallas_attn", "forward rows=64", ms=1),
        result("pallas_attn-xla", "", ms=0.5),
        result("cudnn", "folded", ms=3),
        result("cudnn", "", ms=8),
        result("cudnn", "folded, merged", failed="wrong result"),
        result("jax.nn-xla", "", ms=10),
    ]
    table, failure = report.table({"targets": {"w": None}, "results": results}).split("\n\n")
    assert cells(table)["w", "vs best public peer"] == "1.50× cudnn (folded)"
    assert cells(table)["w", "vs jax.nn-xla"] == "5.00×"
    assert cells(table)["w", "our xla vs jax.nn-xla"] == "20.00×"
    assert failure == "cudnn (folded, merged) failed on w: wrong result"
