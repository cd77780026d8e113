"""The book holds together: every claim has its page and its properties, and every link is live."""

import ast
import re
from importlib import import_module
from pathlib import Path

import pytest

from derivations.claims import CLAIMS, CONDITIONAL, verdict

HERE = Path(__file__).parent
PAGES = {page: page.read_text() for page in sorted(HERE.glob("*.md"))}


def marked(kind):
    """Return {(file, test): ids} for the tests with this marker."""
    found = {}
    for path in HERE.glob("test_*.py"):
        for name, test in vars(import_module(f"derivations.{path.stem}")).items():
            marks = getattr(test, "pytestmark", []) if name.startswith("test_") else []
            if ids := {claim for mark in marks if mark.name == kind for claim in mark.args}:
                found[path.name, name] = ids
    return found


def test_every_claim_has_a_property_and_every_condition_a_counter_example():
    assert set().union(*marked("claim").values()) == set(CLAIMS)
    assert set().union(*marked("unmet").values()) == CONDITIONAL


def test_every_claim_is_stated_once():
    heads = re.findall(r"^(?:\*\*([DVTKZ\d, ]+)\.\*\*|## (E\d+)$)", "".join(PAGES.values()), re.M)
    assert sorted(re.findall(r"[DVTKZE]\d+", str(heads))) == sorted(CLAIMS)


def test_the_pages_link_to_exactly_the_properties_that_exist():
    links = re.findall(r"\[([\w ]+)\]\((test_\w+\.py)\)", "".join(PAGES.values()))
    linked = {(file, "test_" + text.replace(" ", "_")) for text, file in links}
    assert linked == set(marked("claim") | marked("unmet"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_their_files_and_code(page):
    for text, file in re.findall(r"\[([^\]]+)\]\(([\w./]+)[#)]", PAGES[page]):
        assert (HERE / file).exists(), file
        if file.startswith("../probgen/"):
            module = import_module(file.removeprefix("../").removesuffix(".py").replace("/", "."))
            scope = module
            for name in text.strip("`").split("."):
                scope = vars(scope)[name]


def test_the_oracles_know_nothing_of_probgen():
    tree = ast.parse((HERE / "oracles.py").read_text())
    imports = [ast.unparse(n) for n in ast.walk(tree) if isinstance(n, ast.Import | ast.ImportFrom)]
    assert not re.search("probgen|derivations|torch", str(imports))


def test_a_verdict_follows_the_results():
    assert verdict("D1", ["passed"], []) == "holds"
    assert verdict("D1", ["passed", "failed"], []) == "FAILS"
    assert verdict("D1", ["skipped"], []) == "NOT CHECKED"
    assert verdict("D9", ["passed"], []) == "NOT CHECKED"
    assert verdict("D9", ["passed"], ["passed"]) == "holds on condition"
