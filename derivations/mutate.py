"""Prove that the properties can fail: `make mutate`.

Runs mutmut with one more operator, which makes each calculation 0.1% too large, and then holds
every surviving mutant against the reasons in survivors.toml. Arguments go to `mutmut run`.
"""

import json
import os
import sys
import tomllib
from collections import Counter
from pathlib import Path

import libcst as cst
from mutmut.__main__ import cli
from mutmut.mutation.diff_apply import get_diff_for_mutant
from mutmut.mutation.mutators import mutation_operators

ARITHMETIC = (cst.Add, cst.Subtract, cst.Multiply, cst.Divide, cst.Power)
FUNCTIONS = {"addcmul", "exp", "expm1", "log", "log1p", "logaddexp", "mean", "ndtr", "log_ndtr"}
FUNCTIONS |= {"randn_like", "rand_like", "sigmoid", "sqrt", "square", "sum", "var", "new_ones"}
FUNCTIONS |= {"binary_cross_entropy_with_logits", "cumsum", "einsum", "logsumexp", "softmax"}
NUDGE = "1.001"


def nudge(node):
    """Yield node * 1.001, for arithmetic and for calls of numerical functions."""
    if isinstance(node, cst.Call):
        name = node.func.attr if isinstance(node.func, cst.Attribute) else node.func
        chosen = getattr(name, "value", None) in FUNCTIONS
    else:
        chosen = isinstance(node.operator, ARITHMETIC)
    if chosen:
        brackets = {"lpar": [cst.LeftParen()], "rpar": [cst.RightParen()]}
        inner = node.with_changes(**brackets)
        yield cst.BinaryOperation(inner, cst.Multiply(), cst.Float(NUDGE), **brackets)


def report():
    """Print the score, and return whether every survivor has its reason."""
    reasons = tomllib.loads(Path(__file__).with_name("survivors.toml").read_text())["reason"]
    counts, total, unexplained = Counter(), 0, 0
    for meta in sorted(Path("mutants").rglob("*.py.meta")):
        source = meta.relative_to("mutants").with_suffix("")
        for name, code in json.loads(meta.read_text())["exit_code_by_key"].items():
            total += 1
            # 33 means that no property reaches the function, and None that it was not run.
            if code not in (0, 33, None):
                continue
            diff = get_diff_for_mutant(name, path=source).splitlines()
            old, new = (" ".join(d[1:].strip() for d in diff[2:] if d.startswith(s)) for s in "-+")
            why = next((r["why"] for r in reasons if any(c in old for c in r["code"])), None)
            if why is None or code is None:
                unexplained += 1
                print(f"UNEXPLAINED {name}\n  - {old}\n  + {new}")
            counts[why or "Unexplained."] += 1
    print(f"\nKilled {total - counts.total()} of {total} mutants. The survivors:")
    for why, count in counts.most_common():
        print(f"{count:4}  {why}")
    return unexplained == 0


if __name__ == "__main__":
    os.environ |= {"PROFILE": "mutation", "OMP_NUM_THREADS": "1"}
    mutation_operators.extend((kind, "number", nudge) for kind in (cst.BinaryOperation, cst.Call))
    cli(["run", *sys.argv[1:]], standalone_mode=False)
    sys.exit(not report())
