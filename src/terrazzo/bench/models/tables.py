"""A model's report as tables for the terminal."""

from statistics import median

from rich.console import Group, RenderableType
from rich.table import Column
from rich.text import Text

from terrazzo.bench.models.run import ModelReport
from terrazzo.bench.report import count_threads
from terrazzo.bench.tables import goals_table, titled_table


def report_tables(report: ModelReport) -> RenderableType:
    facts, accuracy = report.environment, report.accuracy
    headings = "Decode, tokens/s", "Best", f"Prefill of {report.prefill_tokens}, s", "Best"
    table = titled_table(
        f"{report.model}, {report.scheme}, {count_threads(report.threads)}",
        "Contender",
        *(Column(each, justify="right") for each in headings),
    )
    for name, times in report.times.items():
        decode = (f"{pick(times.decode):.1f}" for pick in (median, max))
        table.add_row(name, *decode, *(f"{pick(times.prefill):.3f}" for pick in (median, min)))
    checked = f"Logits were checked at {accuracy.positions} positions."
    if accuracy.near_ties:
        checked += f" Routers nearly tie at {accuracy.near_ties}, "
        checked += f"where the error is {accuracy.error_at_near_ties:.1e}."
    machine = Text(f"Terrazzo {facts['version']} on {facts['cpu']}, path {facts['path']}")
    return Group(machine, "", table, "", goals_table(report.goals), Text(checked))
