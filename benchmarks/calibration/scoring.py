"""Compares findings with what was planted, and writes the result as Markdown."""

from collections import Counter


def is_right(case, findings):
    if case.rule is None:
        return not findings
    return bool(findings) and findings[0].rule == case.rule and case.path in (None, findings[0].path)


def markdown(results):
    """`results` pairs each case with its findings for each seed."""
    runs = [(case, findings) for case, seeds in results for findings in seeds]
    healthy = [findings for case, findings in runs if case.rule is None]
    faulty = [is_right(case, findings) for case, findings in runs if case.rule]
    errors = [any(finding.severity == "error" for finding in findings) for findings in healthy]
    return "\n".join(
        [
            f"Healthy runs with an error: {_share(errors)}.",
            f"Healthy runs with no finding: {_share([not findings for findings in healthy])}.",
            f"Faults whose first finding is right: {_share(faulty)}.",
            "",
            "| run | expected | right | found instead |",
            "|---|---|---|---|",
            *(_row(case, seeds) for case, seeds in results),
        ]
    )


def _row(case, seeds):
    wrong = Counter(
        _name(findings[0]) if findings else "nothing" for findings in seeds if not is_right(case, findings)
    )
    instead = "; ".join(f"{name} ({count})" for name, count in wrong.items())
    expected = _name(case) if case.rule else "nothing"
    return f"| {case.name} | {expected} | {len(seeds) - wrong.total()}/{len(seeds)} | {instead} |"


def _name(found):
    return f"`{found.rule}`" + (f" at `{found.path}`" if found.path else "")


def _share(flags):
    return f"{sum(flags)} of {len(flags)}" + (f" ({sum(flags) / len(flags):.0%})" if flags else "")
