"""`arctune doctor`."""

import argparse
import json
from dataclasses import asdict

from arctune.doctor.examination import examine
from arctune.doctor.findings import Finding
from arctune.report import printable

_WORKS, _BROKEN, _PARTLY = 0, 3, 4  # 1 and 2 mean what they do in every command.
_SUMMARIES = {
    _WORKS: "Everything that is installed works.",
    _BROKEN: "arctune cannot run. To mend it, run this, then `arctune doctor` again:",
    _PARTLY: "arctune runs, but has a problem. To mend it, run this, then `arctune doctor` again:",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--tensorrt",
        action="store_true",
        help="run every plugin, a training step and a prediction as engines, beside ONNX Runtime",
    )
    parser.epilog = "Exit status: 0 all works, 3 nothing runs, 4 it runs but has a problem."


def run(args: argparse.Namespace) -> int:
    if args.tensorrt:
        return _try_engines(args.json)
    findings = examine()
    problems = [each for each in findings if each.status == "problem"]
    fixes = list(dict.fromkeys(each.fix for each in problems if each.fix))
    runs = any(each.name == "cpu" and each.status == "ok" for each in findings)
    status = _BROKEN if not runs else _PARTLY if problems else _WORKS
    if args.json:
        checks = list(map(asdict, findings))
        print(json.dumps({"ok": status == _WORKS, "runs": runs, "fixes": fixes, "checks": checks}))
    else:
        lines = [line for each in findings for line in _lines(each)]
        lines += ["", _SUMMARIES[status], *(f"  {fix}" for fix in fixes)]
        print("\n".join(map(printable, lines)))
    return status


def _try_engines(as_json: bool) -> int:
    from arctune.doctor import engines

    report = engines.try_engines()
    if as_json:
        print(json.dumps({"ok": report.ok, **asdict(report)}))
    else:
        print("\n".join(map(printable, report.lines())))
    return _WORKS if report.ok else _BROKEN if report.stopped else _PARTLY


def _lines(finding: Finding) -> list[str]:
    is_problem = finding.status == "problem"  # Its command comes last, with the others.
    status = finding.status.upper() if is_problem else finding.status
    first = f"{finding.name:<12} {status:<9} {finding.detail}"
    return [first, f"{'':<22} $ {finding.fix}"] if finding.fix and not is_problem else [first]
