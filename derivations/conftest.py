"""Profiles, markers and the table of claims."""

import os
from collections import defaultdict

import pyro
import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from derivations.claims import CLAIMS, verdict

EXAMPLES = 20
PROFILES = {
    "quick": {"max_examples": EXAMPLES},
    "long": {"max_examples": 100 * EXAMPLES},
    # The quick run's examples, without the time spent on shrinking a failure.
    "mutation": {"max_examples": EXAMPLES, "phases": [Phase.explicit, Phase.generate]},
}
for name, options in PROFILES.items():
    shared = {"derandomize": True, "deadline": None, "report_multiple_bugs": False}
    slow = [HealthCheck.too_slow, HealthCheck.differing_executors]
    settings.register_profile(name, suppress_health_check=slow, **shared, **options)
settings.load_profile(os.environ.get("PROFILE", "quick"))


def pytest_addoption(parser):
    parser.addoption("--claims", action="store_true", help="print each claim's verdict")


def pytest_collection_modifyitems(items):
    for item in items:
        for mark in item.iter_markers():
            if mark.name in ("claim", "unmet"):
                item.user_properties += [(mark.name, claim) for claim in mark.args]


@pytest.fixture(autouse=True)
def _fresh_state():
    pyro.clear_param_store()
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # The tensors are tiny.
    yield
    torch.set_num_threads(threads)


def pytest_terminal_summary(terminalreporter, config):
    if not config.getoption("--claims", default=False):
        return
    outcomes = defaultdict(list)
    for outcome in ("passed", "failed", "error", "skipped", "xfailed", "xpassed"):
        for report in terminalreporter.stats.get(outcome, []):
            for key in getattr(report, "user_properties", []):
                outcomes[tuple(key)].append(outcome)
    terminalreporter.section("claims")
    for claim, statement in CLAIMS.items():
        found = outcomes["claim", claim], outcomes["unmet", claim]
        tests = sum(map(len, found))
        terminalreporter.line(f"{claim:4}{verdict(claim, *found):20}{tests:3}  {statement}")
