"""The page at /docs, made from the OpenAPI description. It loads nothing else, so it needs no internet."""

import json
from collections.abc import Iterator
from html import escape
from typing import Any

_STYLE = """
:root { color-scheme: light dark }
body { font: 16px/1.5 system-ui, sans-serif; max-width: 50rem; margin: 2rem auto; padding: 0 1rem }
h2 { font: bold 1.1rem ui-monospace, monospace; margin-top: 2rem }
table { border-collapse: collapse; width: 100% }
th, td { border-top: 1px solid #8885; padding: .2rem .8rem .2rem 0; text-align: left }
code { white-space: pre-wrap; overflow-wrap: anywhere }
"""


def docs_page(description: dict[str, Any]) -> str:
    """Each route, with the keys of its body."""
    title = escape(f"{description['info']['title']} {description['info']['version']}")
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>",
        '<p>Programs can read this description at <a href="openapi.json">openapi.json</a>.</p>',
    ]
    for path, operations in description["paths"].items():
        for method, operation in operations.items():
            parts.append(f"<h2>{method.upper()} {escape(path)}</h2><p>{_prose(operation['description'])}</p>")
            if body := operation.get("requestBody"):
                parts.append("<table><tr><th>key<th>type<th>required")
                parts += [*_key_rows(body["content"]["application/json"]["schema"], ""), "</table>"]
    return "\n".join(parts)


def _prose(text: str) -> str:
    """The text, with what stands between backticks set as code."""
    pieces = enumerate(escape(text).split("`"))
    return "".join(f"<code>{piece}</code>" if index % 2 else piece for index, piece in pieces)


def _key_rows(schema: dict[str, Any], path: str) -> Iterator[str]:
    """A table row for each key of an object, and for the keys of the objects inside it."""
    for key, inner in schema.get("properties", {}).items():
        name = f"{path}[{json.dumps(key, ensure_ascii=False)}]" if path else key
        types = inner["type"] if isinstance(inner["type"], str) else ", ".join(inner["type"])
        required = "yes" if key in schema.get("required", ()) else ""
        yield f"<tr><td><code>{escape(name)}</code><td>{escape(types)}<td>{required}"
        yield from _key_rows(inner, name)
        yield from _key_rows(inner.get("items", {}), f"{name}[i]")
