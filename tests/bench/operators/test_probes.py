from tiers import slow

from terrazzo.bench.operators import probes


@slow
def test_every_probe_reports_and_a_new_m_compiles_nothing(monkeypatch):
    monkeypatch.setattr(probes, "FRESH_PROCESSES", 1)
    monkeypatch.setattr(probes, "OVERHEAD_SAMPLES", 1)
    goals = list(probes.probe_goals([(136, 256)], [1]))

    by_name = {goal.name: goal for goal in goals}
    assert list(by_name) == [
        "Python overhead",
        "First call",
        "A new M",
        "Memory of calls",
        "Memory of packed()",
    ]
    assert [goal.case for goal in goals if goal.name == "First call"] == ["cold", "from the disk cache"]
    assert by_name["A new M"].value == 0
    assert by_name["Memory of calls"].met is None  # weights this small prove nothing
