"""Write the API reference from the docstrings: `python docs/reference.py`."""

import inspect
from functools import cached_property
from pathlib import Path

import bayesjax as bj


def call(name, function):
    """Its signature, without annotations."""
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def section(name, item):
    title = name if inspect.isclass(item) else call(name, item)
    yield f"\n## `{name}`\n\n```text\n{title}\n\n{inspect.getdoc(item)}\n```\n"
    if inspect.isclass(item) and not issubclass(item, Exception):
        for key, member in inspect.getmembers(item):
            is_method = inspect.isfunction(member)
            if key[0] != "_" and (is_method or isinstance(member, property | cached_property)):
                text = " ".join((inspect.getdoc(member) or "").split())
                yield f"- `{call(key, member) if is_method else key}` {text}".rstrip() + "\n"


def page():
    items = {name: getattr(bj, name) for name in sorted(bj.__all__, key=str.swapcase)}
    own = [n for n, item in items.items() if getattr(item, "__module__", "").startswith("bayesjax")]
    borrowed = ", ".join(f"`{name}`" for name in items if name not in own)
    head = f"# API reference\n\n`docs/reference.py` writes this page. {borrowed} are NumPyro's.\n"
    return head + "".join(line for name in own for line in section(name, items[name]))


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page(), "utf-8")
