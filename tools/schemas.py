"""Reads the ops' schemas from their Python sources, which cannot be imported before the build."""

import ast
from pathlib import Path


def read_schemas(folder: Path) -> list[str]:
    """The argument of each `define`. It may be an f-string over constants whose names end in `_SCHEMA`."""
    constants: dict[str, ast.expr] = {}
    arguments = []
    for path in sorted(folder.glob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            match node:
                case ast.Assign(targets=[ast.Name(id=name)]) if name.endswith("_SCHEMA"):
                    constants[name] = node.value
                case ast.Call(func=ast.Name(id="define"), args=[argument]):
                    arguments.append(argument)

    def text(node: ast.expr) -> str:
        match node:
            case ast.JoinedStr(values=parts):
                return "".join(map(text, parts))
            case ast.FormattedValue(value=ast.Name(id=name)):
                return text(constants[name])
        return ast.literal_eval(node)

    return [text(argument) for argument in arguments]
