"""The checker's report as SARIF 2.1.0, which code hosts and editors show."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from terrazzo.version import terrazzo_version

_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
_LEVELS = {"high": "error", "medium": "warning", "low": "note"}
_UNDECIDED = "undecided"

Json = dict[str, Any]


def as_sarif(report: Mapping[str, Any], has_baseline: bool) -> Json:
    """Converts what `terrazzo check --json` prints. Accepted findings stay, as suppressed results."""
    entries = [*report["findings"], *report["undecided"], *report["accepted"]]
    sources = {entry.get("rule", _UNDECIDED): entry.get("source") for entry in entries}
    rules = [
        {"id": name, "shortDescription": {"text": name}, "help": {"text": _help(source)}}
        for name, source in sources.items()
    ]
    failures = [
        {"level": "error", "message": _message(error["error"]), "locations": [_file(error["file"])]}
        for error in report["errors"]
    ]
    run = {
        "tool": {"driver": {"name": "terrazzo", "version": terrazzo_version(), "rules": rules}},
        "invocations": [{"executionSuccessful": not failures, "toolExecutionNotifications": failures}],
        "results": [_result(entry, has_baseline) for entry in entries],
    }
    return {"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}


def _help(source: str | None) -> str:
    return f"The rule is from {source}." if source else "The checker could not decide about this place."


def _result(entry: Json, has_baseline: bool) -> Json:
    is_finding, accepted_by = "rule" in entry, entry.get("accepted_by")
    text = f"{entry['message']}; fix: {entry['fix']}" if is_finding else entry["reason"]
    at = entry["second" if is_finding else "instruction"]
    result = {
        "ruleId": entry.get("rule", _UNDECIDED),
        "level": _LEVELS[entry["rank"]] if is_finding else "warning",
        "message": _message(f"{entry['kernel']} ({entry['chip']}), at {at['address']:#x}: {text}"),
        "locations": [_location(entry, at)],
        "relatedLocations": [_location(entry, entry["first"])] if entry.get("first") else [],
        "partialFingerprints": {"terrazzoSite/v1": entry["site"]},
        "suppressions": [],
        "properties": {name: entry[name] for name in ("rank", "cycles", "cause") if name in entry},
    }
    if accepted_by:
        why = entry["justification"] or ("in the baseline" if accepted_by == "baseline" else "suppressed")
        result["suppressions"] = [{"kind": "external", "justification": why}]
    if has_baseline and accepted_by in (None, "baseline"):
        result["baselineState"] = "unchanged" if accepted_by else "new"
    return result


def _message(text: str) -> Json:
    """Escapes what SARIF would read as a placeholder or a link."""
    return {"text": text.replace("{", "{{").replace("}", "}}").replace("](", "] (")}


def _file(name: str) -> Json:
    path = Path(name)
    uri = path.as_uri() if path.is_absolute() else quote(path.as_posix(), errors="surrogateescape")
    return {"physicalLocation": {"artifactLocation": {"uri": uri}}}


def _location(entry: Json, instruction: Json) -> Json:
    location = _file(entry["file"])
    location["physicalLocation"]["address"] = {
        "absoluteAddress": instruction["address"],
        "kind": "instruction",
    }
    kernel = {"name": entry["kernel"], "kind": "function"}
    return location | {"logicalLocations": [kernel], "message": _message(instruction["text"])}
