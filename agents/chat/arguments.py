"""A tool call's arguments, read by the tool's schema. How a value is written does not always say if it is text."""

from collections.abc import Iterator
from typing import Any, Self


class Spelled(float):
    """A number that remembers how it was written, in case it was meant as text: 1.10 is not release 1.1."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number


class Schema:
    """What a JSON schema allows at one place, through references and unions. A broken or absent one says nothing."""

    def __init__(self, schemas: list[Any], root: Any) -> None:
        self._root, self._options = root, list(_options(schemas, root))

    @classmethod
    def of(cls, name: str, tools: list[dict[str, Any]]) -> Schema:
        """That of the arguments of the tool with this name."""
        functions = (tool.get("function", tool) for tool in tools)
        root = next((function.get("parameters") for function in functions if function.get("name") == name), None)
        return cls([root], root)

    def __bool__(self) -> bool:
        return bool(self._options)

    def field(self, key: str) -> Schema:
        named = [each["properties"].get(key) for each in self._options if isinstance(each.get("properties"), dict)]
        others = [each.get("additionalProperties") for each in self._options]
        return Schema(named if any(named) else others, self._root)

    def item(self, at: int) -> Schema:
        placed = [item for each in self._options for item in _listed(each.get("prefixItems"))[at : at + 1]]
        return Schema(placed or [each.get("items") for each in self._options], self._root)

    def allows(self, kind: str) -> bool:
        return any(kind in _listed(each.get("type")) for each in self._options)

    def is_text(self, written: str) -> bool:
        """Whether a value that was written without quotes is this text."""
        constants = [value for each in self._options for key in ("enum", "const") for value in _listed(each.get(key))]
        is_null = written in ("null", "None") and self.allows("null")
        return written in constants or ((self.allows("string") or self.allows("str")) and not is_null)

    def read(self, value: Any) -> Any:
        """`value`, in which a `Spelled` that stands for text, and would lose its spelling as a number, is that text."""
        if isinstance(value, dict):
            return {key: self.field(key).read(item) if _may_change(item) else item for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.item(at).read(item) if _may_change(item) else item for at, item in enumerate(value)]
        is_respelled = isinstance(value, Spelled) and repr(value) != value.text
        return value.text if is_respelled and self.is_text(value.text) and not self.allows("number") else value


def _may_change(value: Any) -> bool:
    return isinstance(value, dict | list | tuple | Spelled)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _options(schemas: list[Any], root: Any) -> Iterator[dict[str, Any]]:
    waiting, seen = list(schemas), set()
    while waiting:
        if isinstance(schema := waiting.pop(), dict) and id(schema) not in seen:  # a schema may refer to itself
            seen.add(id(schema))
            yield schema
            waiting += [option for key in ("anyOf", "oneOf", "allOf") for option in _listed(schema.get(key))]
            if isinstance(reference := schema.get("$ref"), str):
                target = root
                for key in reference.split("/")[1:]:
                    target = target.get(key) if isinstance(target, dict) else None
                waiting.append(target)
