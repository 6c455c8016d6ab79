"""Makes a failing script shorter, a statement at a time."""

import ast
import re


def shrink(script, still_fails, attempts=25):
    """Statements that nothing reads go for free. Removing any other costs a compile."""
    best, position = _without_unused(script), 0
    if not still_fails(best):
        return script
    while attempts and position < len(statements := _effects(best)):
        shorter = _without_unused(_remove(best, statements[position]))
        attempts -= 1
        if still_fails(shorter):
            best = shorter
        else:
            position += 1
    return best


def _kernel(script):
    return next(x for x in ast.parse(script).body if isinstance(x, ast.FunctionDef))


def _is_definition(node):
    return isinstance(node, ast.Assign) and bool(re.fullmatch(r"[a-bd-z]\d+", _target(node)))


def _target(node):
    return ast.unparse(node.targets[0])


def _effects(script):
    kinds = ast.Assign, ast.Expr, ast.For, ast.While, ast.If
    found = (x for x in ast.walk(_kernel(script)) if isinstance(x, kinds))
    return [x for x in found if not _is_definition(x)]


def _remove(script, node):
    lines = script.splitlines(keepends=True)
    without = "".join(lines[: node.lineno - 1] + lines[node.end_lineno :])
    try:
        ast.parse(without)
    except SyntaxError:  # it was all of a block
        lines[node.lineno - 1 : node.end_lineno] = [" " * node.col_offset + "pass\n"]
        return "".join(lines)
    return without


def _without_unused(script):
    def is_unused(name):
        return len(re.findall(rf"\b{name}\b", script)) == 1

    while True:
        nodes = ast.walk(_kernel(script))
        unused = (x for x in nodes if isinstance(x, ast.Assign) and _target(x).isidentifier())
        node = next((x for x in unused if is_unused(_target(x))), None)
        if node is None:
            return script
        script = _remove(script, node)
