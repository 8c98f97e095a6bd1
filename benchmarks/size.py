"""Count the code lines of truestep and of Lightning: no blank lines, comments or docstrings."""

import ast
import io
import tokenize
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

_NOT_CODE = {tokenize.COMMENT, tokenize.NL, tokenize.NEWLINE, tokenize.INDENT, tokenize.DEDENT, tokenize.ENDMARKER}


def code_lines(path):
    source = path.read_text(encoding="utf-8")
    tokens = (token for token in tokenize.generate_tokens(io.StringIO(source).readline) if token.type not in _NOT_CODE)
    lines = {line for token in tokens for line in range(token.start[0], token.end[0] + 1)}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str):
            lines -= set(range(node.lineno, node.end_lineno + 1))
    return len(lines)


def by_folder(package):
    root, counts = Path(find_spec(package).origin).parent, Counter()
    for path in root.rglob("*.py"):
        counts[path.relative_to(root).parts[0]] += code_lines(path)
    return counts


if __name__ == "__main__":
    ours, theirs = by_folder("truestep"), by_folder("lightning")
    print("| Package | Code lines |\n|---|--:|")
    print(f"| Lightning | {theirs.total():,} |\n| truestep | {ours.total():,} ({ours.total() / theirs.total():.0%}) |")
