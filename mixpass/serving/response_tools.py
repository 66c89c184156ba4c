"""The Responses API's tools as a chat's, which are all plain functions, and a chat's calls as that API's."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from pydantic import Field

from mixpass.chat.params import INPUT, MOST_TOOLS, FieldError, Fields, Function, Text, ToolName, check_size, items
from mixpass.chat.unsupported import log_no_effect

OWN_TYPES = ("function", "custom")
F = TypeVar("F", bound=Fields)


class InputFormat(Fields):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: Text = ""


class CustomTool(Fields):
    """It takes free text, which these models' formats can only write as a string argument."""

    name: ToolName
    description: Text | None = None
    format: InputFormat = InputFormat()

    def as_function(self) -> dict[str, Any]:
        text, rule = {"type": "string", "description": "The tool's input, as plain text."}, self.format
        function = self.model_dump(include={"name", "description"}, exclude_none=True)
        if rule.type == "grammar" and rule.syntax == "regex":
            text["pattern"] = f"^(?:{rule.definition})$"
        elif rule.type == "grammar":
            text["description"] += f" It must follow this Lark grammar:\n{rule.definition}"
            function["input_grammar"] = rule.definition
        parameters = {"type": "object", "properties": {INPUT: text}, "required": [INPUT], "additionalProperties": False}
        return function | {"parameters": parameters}


class Namespace(Fields):
    name: ToolName
    description: Text = ""
    tools: Annotated[list[dict[str, Any]], items(MOST_TOOLS)] = Field([])


class ClientTool(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


def _checked(kind: type[F], fields: dict[str, Any], place: str) -> F:
    try:
        return kind.of(fields)
    except FieldError as error:
        raise FieldError(error.cause, f"{place}.{error.param}" if error.param else place, code=error.code) from None


def _flattened(tools: list[dict[str, Any]], where: str, namespace: str | None) -> Iterator[tuple[ClientTool, Any]]:
    for at, tool in enumerate(tools):
        kind, place = tool.get("type"), f"{where}[{at}]"
        fields = {key: value for key, value in tool.items() if key != "type" and value is not None}
        if not isinstance(kind, str) or (namespace and kind not in OWN_TYPES):
            raise FieldError("it must name a type of tool, such as function or custom", f"{place}.type")
        if kind == "function":
            fields = nested if isinstance(nested := fields.get("function"), dict) else fields  # as a chat has it
            yield ClientTool(_checked(Function, fields, place).name, namespace), fields
        elif kind == "custom":
            custom = _checked(CustomTool, fields, place)
            yield ClientTool(custom.name, namespace, is_custom=True), custom.as_function()
        elif kind == "namespace":
            group = _checked(Namespace, fields, place)
            about = group.description  # It may be long, so only the first member has it.
            for member, function in _flattened(group.tools, f"{place}.tools", group.name):
                lines = f"In namespace {group.name}. {about}".strip(), function.get("description")
                yield member, function | {"description": "\n".join(filter(None, lines))}
                about = ""
        else:
            log_no_effect("hosted tool", kind)


class ToolSet:
    """The model sees a tool under its own name, or as `namespace__name` if another tool has that name too."""

    def __init__(self, places: dict[str, list[dict[str, Any]]]) -> None:
        found: list[tuple[ClientTool, Any]] = []
        for place, tools in places.items():
            for each in _flattened(tools, place, None):
                found.append(each)
                check_size(len(found), MOST_TOOLS, "the number of tools, with those in namespaces,", "tools")
        sharers = Counter(tool.name for tool in {tool for tool, _ in found})
        self._tools: dict[str, ClientTool] = {}
        self.functions = []
        for tool, function in found:
            name = f"{tool.namespace}__{tool.name}" if tool.namespace and sharers[tool.name] > 1 else tool.name
            if self._tools.setdefault(name, tool) != tool:
                raise FieldError(f"two tools are named {name!r}", "tools")
            self.functions.append({"type": "function", "function": function | {"name": name}})
        self._names = {(tool.name, tool.namespace): name for name, tool in self._tools.items()}

    def named(self, shown: str) -> ClientTool:
        return self._tools.get(shown, ClientTool(shown))

    def shown_name(self, name: Any, namespace: Any) -> Any:
        return (
            self._names.get((name, namespace), name) if isinstance(name, str) and isinstance(namespace, str) else name
        )

    def chat_choice(self, choice: Any) -> Any:
        if not isinstance(choice, dict):
            return choice
        if choice.get("type") == "allowed_tools" and isinstance(allowed := choice.get("tools"), list):
            named = [function for each in allowed for function in self._chosen(each)]
            if not named and choice.get("mode") == "auto":  # Only hosted tools were allowed.
                return "none"
            return {"type": "allowed_tools", "allowed_tools": {"mode": choice.get("mode"), "tools": named}}
        if choice.get("type") in OWN_TYPES:
            return self._chosen(choice)[0]
        if choice.get("type") not in ("none", "auto", "required"):
            raise FieldError("only a function or a custom tool can be chosen: no hosted tool runs here", "tool_choice")
        return choice

    def _chosen(self, reference: Any) -> list[Any]:
        """What a reference to a tool or to a namespace stands for."""
        if not isinstance(reference, dict) or "function" in reference:
            return [reference]
        kind, name = reference.get("type"), reference.get("name")
        names = [self.shown_name(name, reference.get("namespace"))] if kind in OWN_TYPES else []
        names += [shown for shown, tool in self._tools.items() if kind == "namespace" and tool.namespace == name]
        return [{"type": "function", "function": {"name": each}} for each in names]


def free_text(arguments: str) -> str:
    """A custom tool's input. Arguments that are not one string are passed on as they were written."""
    values = list(json.loads(arguments, parse_int=float).values())  # int() refuses a number of many digits.
    return values[0] if len(values) == 1 and isinstance(values[0], str) else arguments
