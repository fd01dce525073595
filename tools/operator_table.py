"""Write docs/operators.md from the registries of rules, gradients and lowerings, and from the shipped targets."""

from pathlib import Path

import prism_passes.backend.pipeline  # noqa: F401  (registers everything)
from prism_passes.backend.iree.devices import device_named
from prism_passes.backend.selection import Compilable
from prism_passes.dialect import operators
from prism_passes.dialect.operators import Operator
from prism_passes.rewrite.fallbacks import has_standard_body
from prism_passes.rewrite.rule import Rule, all_rules, gradient_for
from prism_passes.targets.files import load_target, shipped_names

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
MOST_NAMED_EXCEPTIONS = 3
INTRODUCTION = """# Operators

`python3 tools/dev.py docs` writes this page from the rules and the target files.

- **Routes** are the rules that take the operator apart. The planner chains them; `onnx-prism check` shows the chain for
  your model. A route marked ~ is an approximation, and needs `--approximate`.
- **Own** says whether the operator has a gradient rule (G) and a lowering (L) of its own. Without one, `grad` and
  `compile` go through its routes.
- **Missing on** names the shipped targets that never take it. The others may take it only under conditions.
"""


def route(rule: Rule) -> str:
    name = f"`{rule.binding.function.__name__}`"
    return f"~{name} (error {rule.error})" if rule.error else name


def routes(operator: Operator, rules: list[Rule]) -> str:
    if not rules and has_standard_body(operator):
        return "the standard's body"
    return ", ".join(dict.fromkeys(map(route, rules)))


def missing_on(operator: Operator) -> str:
    """By the targets that take it, if those are few."""
    missing = [name for name in shipped_names() if not load_target(name).lists(operator)]
    present = sorted(set(shipped_names()) - set(missing))
    if len(present) > MOST_NAMED_EXCEPTIONS:
        return ", ".join(missing)
    return f"all but {', '.join(present)}" if present else "all"


def row(operator: Operator, rules: list[Rule]) -> str:
    own = " ".join(
        mark for mark, find in (("G", gradient_for), ("L", Compilable(device_named()).lists)) if find(operator)
    )
    return f"| {operator} | {routes(operator, rules)} | {own} | {missing_on(operator)} |"


def table(title: str, entries: dict[Operator, list[Rule]]) -> str:
    rows = [row(operator, entries[operator]) for operator in sorted(entries, key=str)]
    return "\n".join([f"## {title}\n", "| Operator | Routes | Own | Missing on |", "|---|---|---|---|", *rows, ""])


def page() -> str:
    def newest(kind: str, domain: str) -> Operator:
        return operators.operator(kind, domain, operators.NEWEST_OPSET)

    domains = operators.standard_domains()
    standard: dict[Operator, list[Rule]] = {newest(kind, ""): [] for kind, domain in domains.items() if not domain}
    private: dict[Operator, list[Rule]] = {}
    for rule in all_rules():
        for domain in rule.domains or [domains[rule.kind]]:
            (private if rule.domains else standard).setdefault(newest(rule.kind, domain), []).append(rule)
    return "\n".join([INTRODUCTION, table("The standard's", standard), table("onnxruntime's", private)])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
