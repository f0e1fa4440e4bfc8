"""The Jinja sandbox that transformers renders chat templates in, made faster.

A template runs once or more for each record, and Jinja's sandbox spends most of that time on its
safety checks. The classes here skip the checks for operations that are always allowed, and give
the same text.

Every use of a private part of Jinja is in this file.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from types import BuiltinMethodType
from typing import Any, NoReturn

import msgspec
from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from tokenmill.core.errors import TokenmillError

_DICT_ATTRIBUTES = frozenset(dir(dict))
_SAFE_LOOP_ATTRIBUTES = frozenset(
    ("index", "index0", "first", "last", "length", "previtem", "nextitem")
)
_SAFE_STR_METHODS = frozenset(
    ("startswith", "endswith", "strip", "lstrip", "rstrip", "split", "replace", "lower", "upper")
)
_SAFE_DICT_METHODS = frozenset(("get", "items", "keys", "values"))
_JINJA_KEYWORDS = ("_loop_vars", "_block_vars")

# `json.dumps` would make a new encoder for each call. A template cannot make a list or a dict hold
# itself, so there are no cycles to check for.
_encode_default_json = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode


class _GenerationTag(Extension):
    """Accepts transformers' `{% generation %}` blocks. The loss mask never depends on them."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        """Parse a `{% generation %}` block into a node that just renders its body."""
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body).set_lineno(line)


class TemplateNamespace(Namespace):
    """A template's `namespace()`, with its values in plain attributes, which are fast to read."""

    __getattribute__ = object.__getattribute__

    def __init__(self, /, *values: Any, **named: Any) -> None:
        for name, value in dict(*values, **named).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        """Set an attribute, as `{% set ns.name = value %}` does. Private names are refused."""
        if name[:1] == "_":
            raise SecurityError(f"a namespace cannot hold {name!r}")
        self.__dict__[name] = value


class _InliningCodeGenerator(CodeGenerator):
    """Compiles a template's commonest operations to plain Python, because Jinja's calls are slow.

    They are look-ups such as `message.role`, `loop.first` and `ns.found`, and calls such as
    `content.strip()`. Each becomes `(shortcut if type(value) is T else checked)`, where the sandbox
    always allows the shortcut on the exact type T. The template's syntax only suggests which T to
    test for, so a misleading name costs time and bypasses no check.
    """

    def visit_Template(self, node: nodes.Template, frame: Frame | None = None) -> None:
        self._namespace_variables = _variables_set_to_namespaces(node)
        super().visit_Template(node, frame)

    def visit_Call(self, node: nodes.Call, frame: Frame, forward_caller: bool = False) -> None:
        """Write the Python code for a call, with a shortcut for a safe method of a str or a dict.

        The arguments are written twice, so only a call whose arguments are constants gets one.
        """
        method = node.node
        is_simple_call = not forward_caller and _has_only_constant_arguments(node)
        if is_simple_call and isinstance(method, nodes.Getattr):
            if method.attr in _SAFE_STR_METHODS:
                self._emit_method_call(method, node.args, frame, owner_type="str")
                return
            if method.attr in _SAFE_DICT_METHODS:
                self._emit_method_call(method, node.args, frame, owner_type="dict")
                return
        super().visit_Call(node, frame, forward_caller=forward_caller)

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        self._emit_lookup(node, node.attr, frame, super().visit_Getattr)

    def visit_Getitem(self, node: nodes.Getitem, frame: Frame) -> None:
        key = node.arg.value if isinstance(node.arg, nodes.Const) else None
        self._emit_lookup(node, key, frame, super().visit_Getitem)

    def _emit_lookup(
        self, node: Any, key: object, frame: Frame, emit_default: Callable[..., None]
    ) -> None:
        """Write the Python code for a template's `variable.key` or `variable["key"]`.

        The code reads `key` directly from a dict or a namespace that has it, and from a loop if it
        is one of the usual attributes. Every other look-up goes through the sandbox's checks.

        Args:
            node: Jinja's `Getattr` or `Getitem` node.
            key: The attribute's name or the constant subscript. None if it is not a constant.
            frame: Jinja's current scope.
            emit_default: Jinja's own visitor, which writes the checked look-up when it is called
                with `node` and `frame`.
        """
        is_on_a_variable = isinstance(node.node, nodes.Name)
        if not is_on_a_variable or type(key) is not str or key in _DICT_ATTRIBUTES:
            emit_default(node, frame)
            return
        variable = node.node.name
        name = frame.symbols.ref(variable)
        if variable == "loop" and key in _SAFE_LOOP_ATTRIBUTES:
            shortcut = f"{name}.{key}"
            condition = f"type({name}) is LoopContext"
        elif variable in self._namespace_variables:
            shortcut = f"{name}.__dict__[{key!r}]"
            condition = f"type({name}) is environment.namespace_type and {key!r} in {name}.__dict__"
        else:
            shortcut = f"{name}[{key!r}]"
            condition = f"type({name}) is dict and {key!r} in {name}"
        self.write(f"({shortcut} if {condition} else ")
        emit_default(node, frame)
        self.write(")")

    def _emit_method_call(
        self, method: nodes.Getattr, arguments: list[nodes.Expr], frame: Frame, *, owner_type: str
    ) -> None:
        """Write the Python code for a template's `owner.method(arguments)`, in the scope `frame`.

        `owner_type` names the built-in type on which that method is always safe. The code evaluates
        the owner once, and calls the method directly if the owner has exactly that type. Otherwise
        the look-up and the call go through the sandbox's checks.
        """

        def emit_arguments() -> None:
            for argument in arguments:
                self.visit(argument, frame)
                self.write(", ")

        owner = self.temporary_identifier()
        self.write(f"({owner}.{method.attr}(")
        emit_arguments()
        self.write(f") if type({owner} := ")
        self.visit(method.node, frame)
        self.write(f") is {owner_type} else ")
        self.write(f"environment.call(context, environment.getattr({owner}, {method.attr!r}), ")
        emit_arguments()
        self.write("))")


def _variables_set_to_namespaces(template: nodes.Template) -> set[str]:
    """Return each name for which a parsed template has `{% set name = namespace(...) %}`."""
    names = set()
    for assignment in template.find_all(nodes.Assign):
        match assignment.target, assignment.node:
            case nodes.Name(name=name), nodes.Call(node=nodes.Name(name="namespace")):
                names.add(name)
    return names


def _has_only_constant_arguments(call: nodes.Call) -> bool:
    """Return True if all the arguments of a parsed call, if any, are positional literals."""
    if call.kwargs or call.dyn_args or call.dyn_kwargs:
        return False
    return all(isinstance(argument, nodes.Const) for argument in call.args)


class TemplateSandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox as transformers sets it up, with shortcuts for what it always allows."""

    def __init__(self, now: datetime) -> None:
        """Set up Jinja with the options, filters and functions that transformers gives templates.

        `now` is the fixed time that a template's `strftime_now` formats.
        """
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        self._compiled: dict[str, Callable[[dict[str, Any]], str]] = {}
        self.filters["tojson"] = _to_json
        self.globals.update(
            raise_exception=_raise_exception,
            strftime_now=lambda format: now.strftime(format),
            namespace=TemplateNamespace,
        )

    def renderer(self, source: str, variables: dict[str, Any]) -> Callable[..., str]:
        """Compile the chat template text `source`, and return a function that renders it to text.

        The function takes keyword arguments only, such as `messages=...`, which add to `variables`
        or override them. It lets any error of the template through, such as the `TemplateError` of
        `raise_exception`. The compiled template is cached in this sandbox.

        Raises:
            TokenmillError: If `source` is not valid Jinja.
        """
        if source not in self._compiled:
            try:
                self._compiled[source] = self.compiled(self.parse(source))
            except TemplateSyntaxError as error:
                raise TokenmillError(
                    f"The chat template is not valid Jinja: line {error.lineno}: {error.message}\n"
                    "Mend it, or give another with --template."
                ) from None
        render = self._compiled[source]
        constants = {**self.globals, **variables}
        return lambda **given: render(constants | given)

    def compiled(self, tree: nodes.Template) -> Callable[[dict[str, Any]], str]:
        """Compile a parsed template, and return a function that renders it to text.

        The function takes a dict of all the variables, which must include `self.globals`.
        """
        template = self.from_string(tree)

        def render(variables: dict[str, Any]) -> str:
            # `Template.render` merges its globals on every call, which costs as much as rendering
            # a message.
            context = Context(self, variables, None, template.blocks)
            return "".join(template.root_render_func(context))

        return render

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Return the value of a template's `obj.attribute`, as Jinja's sandbox would, but faster.

        For a dict that is the item with that key, unless `attribute` names a method of `dict`, such
        as `items`. A missing or forbidden attribute raises nothing here, and gives Jinja's
        undefined. The sandbox's check is skipped only for a dict's keys, a namespace's values, and
        the usual attributes of a loop and methods of a string.
        """
        kind = type(obj)
        if kind is dict:
            if attribute not in _DICT_ATTRIBUTES:
                return obj[attribute] if attribute in obj else self.undefined(None, obj, attribute)
        elif kind is TemplateNamespace:
            if attribute in obj.__dict__:
                return obj.__dict__[attribute]
        elif (kind is LoopContext and attribute in _SAFE_LOOP_ATTRIBUTES) or (
            kind is str and attribute in _SAFE_STR_METHODS
        ):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def call(self, context: Context, obj: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call `obj` with a template's arguments, and return its result.

        `namespace` and the methods of a string are called directly, for speed. Anything else goes
        through Jinja's sandbox with `context`, which raises SecurityError for an unsafe callable.
        """
        if obj is TemplateNamespace or (
            type(obj) is BuiltinMethodType and type(obj.__self__) is str
        ):
            return obj(*args, **without_jinja_keywords(kwargs))
        return super().call(context, obj, *args, **kwargs)


class ChatSandbox(TemplateSandbox):
    """The sandbox for chat templates, which also inlines the commonest look-ups and method calls.

    Those bypass `getattr`, `getitem` and `call`, so a class that overrides one of these must not
    derive from this.
    """

    code_generator_class = _InliningCodeGenerator
    # The generated code reads this, since it cannot import the class.
    namespace_type = TemplateNamespace


def without_jinja_keywords(keywords: dict[str, Any]) -> dict[str, Any]:
    """Return the keyword arguments of a call in a template, without those that Jinja adds."""
    return {name: value for name, value in keywords.items() if name not in _JINJA_KEYWORDS}


def takes_context(function: Callable[..., Any]) -> bool:
    """Return True if Jinja passes this filter its context or environment before the value."""
    return hasattr(function, "jinja_pass_arg")


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Return `value` as JSON, as transformers' `tojson` filter does.

    Unlike Jinja's own filter, it neither escapes HTML characters nor sorts keys by default.
    """
    if not ensure_ascii and not sort_keys and separators is None:
        if indent is None:
            return _encode_default_json(value)
        if type(indent) is int and indent > 0:
            # `json` is slow to indent. msgspec changes only the white space of a JSON text, and
            # refuses what is not strictly JSON, such as NaN.
            with suppress(ValueError):
                return msgspec.json.format(_encode_default_json(value), indent=indent)
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
