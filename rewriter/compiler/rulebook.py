"""Reads rule files, for the engine and the prover alike."""

import bisect
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from rewriter.compiler.egg import bindings, parse
from rewriter.language.encodings import to_utf_8

_PACKAGE = Path(__file__).resolve().parent.parent
RULES = _PACKAGE / "rules" if (_PACKAGE / "rules").is_dir() else _PACKAGE.parent / "rules"

MAX_FILE_BYTES = 1_000_000
MAX_NESTING = 64

_TOKEN = re.compile(r';[^\n]*|"(?:[^"\\]|\\.)*"|[()]|[^\s();]+', re.DOTALL)


class RuleError(ValueError):
    """A rule file cannot be used. The message names the file and the line."""


@dataclass(frozen=True)
class Rule:
    """One rule as it stands in its file. `comment` is the run of comment lines just above it."""

    name: str
    path: Path
    line: int
    comment: str
    text: str

    @property
    def location(self) -> str:
        return f"{self.path}:{self.line}"

    @property
    def is_algebra(self) -> bool:
        """Whether it is in the rule set `algebra`, and so claims to hold only over the reals."""
        command = self._parsed()
        return bool((command.rule.ruleset if hasattr(command, "rule") else command.name) == "algebra")

    def command(self, ruleset: str | None = None) -> Any:
        """The rule as egglog's parser gives it, under its name, and in `ruleset` if one is given."""
        egg, command = bindings(), self._parsed()
        if isinstance(command, egg.RuleCommand):
            rule = command.rule
            return egg.RuleCommand(egg.Rule(rule.span, rule.head, rule.body, self.name, ruleset or rule.ruleset))
        rule = command.rewrite
        named = egg.Rewrite(rule.span, rule.lhs, rule.rhs, rule.conditions, self.name)
        return egg.RewriteCommand(ruleset or command.name, named, command.subsume)

    def install(self, egraph: Any, ruleset: str | None = None) -> None:
        command = self.command(ruleset)
        with self._located():
            egraph.run_program(command)

    def _parsed(self) -> Any:
        with self._located():
            (command,) = parse(self.text)
        return command

    @contextmanager
    def _located(self) -> Iterator[None]:
        try:
            yield
        except (bindings().EggSmolError, ValueError) as error:
            raise RuleError(f"{self.location}: {str(error).strip()}") from None


@cache
def schema() -> str:
    return (RULES / "schema.egg").read_text(encoding="utf-8")


@cache
def shipped_rules(optimize: bool = True, algebra: bool = True) -> tuple[Rule, ...]:
    """The rules in `rules/`; with `optimize` those in `rules/optimize/`; and with both those in `rules/algebra/`."""
    folders = [".", *["optimize"] * optimize, *["algebra"] * (optimize and algebra)]
    paths = [path for folder in folders for path in sorted((RULES / folder).glob("*.egg"))]
    return read_rules(path for path in paths if path.name != "schema.egg")


def read_rules(paths: Iterable[str | os.PathLike[str]], beside: Iterable[Rule] = ()) -> tuple[Rule, ...]:
    """The rules in the files, which may hold nothing else. A rule with no `:name` is named by its place in its file."""
    rules = tuple(rule for path in dict.fromkeys(map(Path, paths)) for rule in _read(path))
    named = {rule.name: rule for rule in beside}
    for rule in rules:
        if (first := named.setdefault(rule.name, rule)) is not rule:
            raise RuleError(f"{rule.location}: the name {rule.name} is taken by the rule at {first.location}")
    return rules


def _read(path: Path) -> Iterable[Rule]:
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise RuleError(f"{path}: a rule file has at most {MAX_FILE_BYTES:,} bytes")
    # The shipped files are known to be in UTF-8, and every first compilation would wait for the detector.
    utf_8 = data if path.is_relative_to(RULES) else to_utf_8(data)
    text = re.sub(r"\r\n?", "\n", utf_8.decode(errors="replace"))
    lines, breaks = text.split("\n"), [found.start() for found in re.finditer("\n", text)]

    def refuse(offset: int, cause: str) -> RuleError:
        return RuleError(f"{path}:{bisect.bisect_left(breaks, offset) + 1}: {cause}")

    # egglog's parser overflows its stack on deep text, so each form is vetted before it gets there.
    depth, start, count, words = 0, 0, 0, list[str]()
    for token in _TOKEN.finditer(text):
        word = token.group()
        if word.startswith(";"):
            continue
        if depth == 0:
            start, words = token.start(), []
        if (depth == 0 and word != "(") or (words == ["("] and word not in ("rule", "rewrite")):
            raise refuse(token.start(), f"a rule file holds only (rule ...) and (rewrite ...), not {word!r}")
        if words[-1:] == ["("] and (word.startswith(("py-", "unstable-")) or word in ("delete", "extract", "panic")):
            raise refuse(token.start(), f"a rule may not use {word!r}")
        words.append(word)
        depth += (word == "(") - (word == ")")
        if depth > MAX_NESTING:
            raise refuse(token.start(), f"a rule is nested more than {MAX_NESTING} deep")
        if depth == 0:
            line = first = bisect.bisect_left(breaks, start)
            while first and lines[first - 1].startswith(";"):
                first -= 1
            comment = " ".join(each.lstrip("; ") for each in lines[first:line])
            name = words[words.index(":name") + 1].strip('"') if ":name" in words else ""
            count += 1
            yield Rule(name or f"rule {count} of {path}", path, line + 1, comment, text[start : token.end()])
    if depth:
        raise refuse(start, "this rule's parenthesis is never closed")
