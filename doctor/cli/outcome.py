"""One command's result, and how it is written as JSON, as JUnit and as GitHub's annotations."""

import json
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from ..documents import to_plain
from ..findings import Finding, by_severity
from ..machine.redaction import without_credentials
from ..text_report import fenced, finding_lines, inert

SCHEMA = 1


@dataclass
class Outcome:
    command: str | None
    findings: list[Finding] = field(default_factory=list)
    data: dict[str, Any] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)  # the text above the findings
    _: KW_ONLY
    closing: list[str] = field(default_factory=list)  # and below them
    closing_findings: list[Finding] = field(default_factory=list)  # known early, and added last
    # Text for a program to read; findings then go to standard error.
    script: bool = False
    brief: bool = False  # the text leaves out the notes that are only for the record
    for_another_machine: bool = False  # so its commands do not name our own llama-doctor
    status: int = 0  # an exit code that the findings alone do not give

    def ordered_findings(self) -> list[Finding]:
        return by_severity(self.findings)


def as_json(outcome: Outcome) -> str:
    """The one object that --json prints, with credentials masked."""
    body = {
        "schema": SCHEMA,
        "command": outcome.command,
        **outcome.data,
        "findings": outcome.ordered_findings(),
    }
    # The same string to any parser, but no workflow command to GitHub's runner.
    return json.dumps(_masked(to_plain(body)), indent=2).replace("##[", "##\\u005b")


def _masked(value: Any) -> Any:
    if isinstance(value, str):
        return without_credentials(value)
    if isinstance(value, dict):
        return {_masked(key): _masked(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_masked(item) for item in value]
    return value


def as_junit(outcome: Outcome) -> bytes:
    """One case for the command, which fails with its errors; the other findings are its output."""
    findings = outcome.ordered_findings()
    errors = [found for found in findings if found.severity == "error"]
    from xml.etree import ElementTree

    suite = ElementTree.Element(
        "testsuite", name="llama-doctor", tests="1", failures=str(min(1, len(errors)))
    )
    case = ElementTree.SubElement(suite, "testcase", classname="llama-doctor", name=outcome.command or "")
    if errors:
        failure = ElementTree.SubElement(
            case, "failure", type=errors[0].code, message=inert(errors[0].message)
        )
        failure.text = "\n".join(inert(line) for error in errors for line in (error.message, *error.evidence))
    lines = [*outcome.lines, *(f"{found.severity}: {found.message} [{found.code}]" for found in findings)]
    ElementTree.SubElement(case, "system-out").text = "\n".join(map(inert, lines))
    return bytes(ElementTree.tostring(suite, encoding="utf-8", xml_declaration=True))


def annotations(outcome: Outcome) -> list[str]:
    """One workflow command for each error and warning."""
    lines = []
    for found in outcome.ordered_findings():
        if found.severity == "info":
            continue
        fix = (found.fix.text, *found.fix.commands) if found.fix else ()
        text = "%0A".join(inert(line).replace("%", "%25") for line in (found.message, *fix))
        lines.append(f"::{found.severity} title=llama-doctor {found.code}::{text}")
    return lines


def step_summary(outcome: Outcome) -> str:
    findings = [line for found in outcome.ordered_findings() for line in finding_lines(found)]
    verdict = f": {outcome.data['verdict']}" if "verdict" in outcome.data else ""
    body = list(outcome.lines)
    if body and findings:
        body.append("")
    body += findings
    return "\n".join([f"### llama-doctor {outcome.command}{verdict}", "", *fenced(body), ""])
