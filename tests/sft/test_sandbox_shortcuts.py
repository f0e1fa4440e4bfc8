"""The chat sandbox's shortcuts give what Jinja's own sandbox and Python's `json` give."""

import json
from datetime import datetime

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokenmill.core.jinja_sandbox import ChatSandbox
from tokenmill.sources.json_cells import parse_json_cell

SANDBOX = ChatSandbox(datetime(2025, 1, 1))

JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda items: st.lists(items, max_size=3) | st.dictionaries(st.text(), items, max_size=3),
    max_leaves=8,
)
AWKWARD_JSON_VALUES = [{}, [], {"a": [[], {}]}, 10**30, -0.0, 1e-5, 1e22, '\x7f\u2028", :{\\']


class Lookalike:
    """Has the names that the shortcuts are for, but the sandbox must refuse to call its methods."""

    index0 = found = "its own"

    def strip(self):
        return "called"

    strip.unsafe_callable = True
    get = strip


class TextLookalike(str):
    strip = Lookalike.strip


class DictLookalike(dict):
    get = Lookalike.strip


def outcome(render, **variables):
    """Return the text that `render` gives, or the type and the message of its error."""
    try:
        return render(**variables)
    except Exception as error:
        return type(error), str(error)


@pytest.mark.parametrize(
    "source",
    [
        "{{ value.strip() }}",
        "{{ value.strip('a').split(' ', 1)[0].upper() }}",
        "{{ value.split(sep=' ') }}",
        "{{ value.lower(1) }}",
        "{{ value.get('found', 'default') }}",
        "{{ value.get() }}",
        "{% for key, item in value.items() if key.startswith('f') %}{{ item }}{% endfor %}",
        "{% macro show(text=value.strip()) %}{{ text }}{% endmacro %}{{ show() }}",
        "{% for _ in 'ab' %}{{ loop.index0 }}{{ loop['last'] }}{{ loop.previtem }}{% endfor %}",
        "{% for _ in 'ab' %}{{ loop._iterator.x }}{% endfor %}",
        "{% set loop = value %}{{ loop.index0 }}",
        "{% set ns = namespace(found=value) %}{{ ns.found }}{{ ns['found'] }}{{ ns.other }}",
        "{% set ns = namespace() %}{% set ns = value %}{{ ns.found }}",
        "{% if value %}{% set ns = namespace(found=1) %}{% endif %}{{ ns.found }}",
        "{% set step = cycler(' a ', ' b ') %}{{ step.next().strip() }}{{ step.next() }}",
    ],
)
def test_shortcuts_give_what_jinja_gives_on_any_type(source):
    render = SANDBOX.renderer(source, {})
    render_with_jinja = ImmutableSandboxedEnvironment().from_string(source).render
    values = ["a b a ", "", None, 3, ["a"], {"found": 1, "index0": 2, "get": 3, "strip": 4}]
    values += [Lookalike(), TextLookalike(" a "), DictLookalike(found=1)]
    for variables in [{}, *({"value": value} for value in values)]:
        assert outcome(render, **variables) == outcome(render_with_jinja, **variables), variables


@settings(max_examples=100)
@example(AWKWARD_JSON_VALUES)
@example([float("nan"), "\ud800"])
@example({1: (2, 3), None: "\ud800"})
@given(JSON_VALUES)
def test_tojson_writes_what_json_writes(value):
    render = SANDBOX.renderer("{{ value | tojson(indent=indent) }}", {})
    for indent in (None, 0, 2, 4, "\t"):
        expected = json.dumps(value, ensure_ascii=False, indent=indent)
        assert render(value=value, indent=indent) == expected


@settings(max_examples=100)
@example(AWKWARD_JSON_VALUES)
@example([float("inf"), "\ud800"])
@given(JSON_VALUES)
def test_tools_as_text_are_parsed_as_json_parses_them(value):
    text = json.dumps(value)
    assert repr(parse_json_cell(text)) == repr(json.loads(text))
