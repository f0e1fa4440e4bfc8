"""Python that worked with the release still works: the API may grow, and nothing else."""

import json

import pytest
from compatibility import cases, surface

import tokenmill

API = cases.recorded("api")
FUNCTIONS = API["functions"]


@pytest.fixture(scope="module")
def objects():
    return surface.instances(cases.STORED / "dataset")


def test_public_names_remain(objects):
    assert set(API["names"]) - set(surface.public_names()) == set()
    for name in API["names"]:
        surface.find(name, objects)
    assert issubclass(tokenmill.TokenmillError, Exception)


@pytest.mark.parametrize("name", API["members"])
def test_members_remain(name, objects):
    surface.find(name, objects)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_calls_mean_the_same(name, objects):
    then, now = FUNCTIONS[name]["parameters"], surface.parameters(surface.find(name, objects))
    assert then.keys() - now.keys() == set()
    places = surface.positional(then)
    assert surface.positional(now)[: len(places)] == places
    for parameter, about in now.items():
        before = then.get(parameter)
        if before is None:
            assert "default" in about or about["kind"].startswith("VAR_"), (
                f"{parameter} is required"
            )
            continue
        assert about["kind"] in (before["kind"], "POSITIONAL_OR_KEYWORD"), parameter
        if "default" in before:
            assert "default" in about, f"{parameter} is required"
            assert json.loads(json.dumps(about["default"])) == before["default"], parameter


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if FUNCTIONS[name]["result"]])
def test_results_keep_their_fields(name, objects):
    now = surface.result_fields(surface.find(name, objects))
    assert set(FUNCTIONS[name]["result"]) - set(now) == set()
