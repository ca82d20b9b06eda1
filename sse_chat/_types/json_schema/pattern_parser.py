"""A parser for the regular expressions in a JSON schema. Supports ECMA-262 syntax and Python's group syntax."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

_TOKEN = re.compile(
    r"""(?P<group>\((?:\?(?:<?[=!]|P?<(?P<group_name>\w+)>|(?P<flags>[aimsu]*):))?(?!\?))
    | \(\?(?P<global_flags>[aimsu]+)\)
    | (?P<quantifier>[*+?]|\{(?P<minimum>\d+)(?P<comma>,(?P<maximum>\d*))?\})\??
    | (?P<anchor>[$^]|\\[AbBZz])
    | (?P<backreference>\\[1-9]\d?|\\k<\w+>|\(\?P=\w+\))
    | (?P<character>\[\^\]|\[\^?\]?(?:\\.|[^]\\])*+\]|\\(?:[pPu]\{[^}]*\}|[pP]\w|u\w{4}|U\w{8}|x\w\w|.)|[^()|])
    | .""",
    re.VERBOSE | re.DOTALL,
)
_ESCAPE = re.compile(r"\\(?:(?P<sign>[pP])(?:\{(?P<category>[^}]*)\}|(?P<letter>\w))|u\{(?P<code>\w+)\}|.)", re.DOTALL)
_CATEGORY = re.compile("[CLMNPSZ][a-z]?")
_QUANTIFIER_BOUNDS = {"*": (0, None), "+": (1, None), "?": (0, 1)}

# The directions of a search, as the step that is added to the position in the text.
FORWARD = 1
BACKWARD = -1


@dataclass(eq=False, slots=True)
class Character:
    """A node that matches one character: a literal, an escape, a character class or `.`."""

    match_character: Callable[[str], bool]


@dataclass(eq=False, slots=True)
class Anchor:
    """A zero-width assertion, such as `^`, `$` or a word boundary."""

    expression: re.Pattern[str]


@dataclass(eq=False, slots=True)
class Concatenation:
    """A node that matches each of `items` in order."""

    items: list[Node]


@dataclass(eq=False, slots=True)
class Alternation:
    """A node that matches any of `branches`, which are separated by `|` in the pattern."""

    branches: list[Concatenation]


@dataclass(eq=False, slots=True)
class Repetition:
    """A node that matches `body` from `minimum` to `maximum` times. `maximum` is None if there is no upper bound."""

    body: Node
    minimum: int
    maximum: int | None


@dataclass(eq=False, slots=True)
class Lookaround:
    """A lookahead if `direction` is FORWARD, or a lookbehind if it is BACKWARD."""

    body: Node
    direction: int
    is_negated: bool


@dataclass(eq=False, slots=True)
class Group:
    """A capturing group. The search records the captured range only if a backreference refers to the group."""

    body: Node
    is_referenced: bool = False


@dataclass(eq=False, slots=True)
class Backreference:
    """A node that matches the text that `group` captured."""

    group: Group


type Node = Character | Anchor | Concatenation | Alternation | Repetition | Lookaround | Group | Backreference


@lru_cache(maxsize=256)
def parse_pattern(pattern: str) -> Node:
    """Return the syntax tree of `pattern`. Raises `re.PatternError` for invalid or unsupported syntax."""
    return _PatternParser(pattern).parse_alternation("", is_nested=False)


class _PatternParser:
    """A recursive descent parser over the tokens of one pattern."""

    def __init__(self, pattern: str) -> None:
        self._tokens = _TOKEN.finditer(pattern)
        self._groups: dict[str, Group] = {}  # by number and by name
        self._group_count = 0

    def parse_alternation(self, flags: str, *, is_nested: bool = True) -> Node:
        """Parse tokens with the regular expression flags `flags`, and return an Alternation.

        Parsing stops at the closing parenthesis if `is_nested`, and otherwise at the end of the pattern.
        """
        branches = [Concatenation([])]
        for token in self._tokens:
            items = branches[-1].items
            if token[0] == ")" and is_nested:
                break
            if token[0] == "|":
                branches.append(Concatenation([]))
            elif token["global_flags"]:
                flags += token["global_flags"]
            elif token["quantifier"] and items and not isinstance(items[-1], Repetition):
                items[-1] = Repetition(items[-1], *_parse_bounds(token))
            else:
                items.append(self._parse_atom(token, flags))
        else:
            if is_nested:
                raise re.PatternError("missing ')'")
        return Alternation(branches)

    def _parse_atom(self, token: re.Match[str], flags: str) -> Node:
        if token["character"]:
            return _parse_character(token[0], flags)
        if token["anchor"]:
            # In ECMA-262, unlike Python, `$` does not match before a trailing newline.
            source = r"\Z" if token[0] == "$" and "m" not in flags else token[0]
            return Anchor(re.compile(f"(?{flags}:{source})"))
        if token["group"]:
            return self._parse_group(token, flags)
        if token["backreference"]:
            number_or_name = re.findall(r"\w+", token[0])[-1]
            if group := self._groups.get(number_or_name):
                group.is_referenced = True
                return Backreference(group)
        raise re.PatternError(f"unexpected {token[0]!r} at index {token.start()}")

    def _parse_group(self, token: re.Match[str], flags: str) -> Node:
        if token["flags"] is not None:
            return self.parse_alternation(flags + token["flags"])
        if token[0].endswith(("=", "!")):
            direction = BACKWARD if "<" in token[0] else FORWARD
            return Lookaround(self.parse_alternation(flags), direction, is_negated=token[0].endswith("!"))
        self._group_count += 1
        number = str(self._group_count)
        group = Group(self.parse_alternation(flags))
        self._groups[number] = group
        self._groups[token["group_name"] or number] = group
        return group


def _parse_bounds(token: re.Match[str]) -> tuple[int, int | None]:
    """Return the minimum and maximum repetition counts of a quantifier `token`."""
    if token["minimum"] is None:
        return _QUANTIFIER_BOUNDS[token["quantifier"]]
    maximum = token["maximum"] if token["comma"] else token["minimum"]
    return int(token["minimum"]), int(maximum) if maximum else None


def _parse_character(source: str, flags: str) -> Character:
    """Return a Character node that matches the single-character expression `source` with the inline flags `flags`.

    The node uses `re`, which cannot backtrack on an expression that matches exactly one character.
    """

    @lru_cache(maxsize=512)
    def match_character(character: str) -> bool:
        translated = _ESCAPE.sub(lambda escape: _translate_escape(escape, character), source)
        return source == "[^]" or re.match(f"(?{flags}:{translated})", character) is not None

    match_character("a")  # raises for invalid syntax
    return Character(match_character)


def _translate_escape(escape: re.Match[str], character: str) -> str:
    """Translate the ECMA-262 escape sequence `escape` to an escape sequence that `re` supports.

    `re` has no Unicode category escapes, so their translation is specific to `character`: it matches `character` if and
    only if `escape` does.
    """
    if escape["code"]:
        return rf"\U{escape['code']:0>8}"
    if not escape["sign"]:
        return escape[0]
    category = escape["category"] or escape["letter"] or ""
    if not _CATEGORY.fullmatch(category):
        raise re.PatternError(rf"{escape[0]} is not supported; use a general category such as \p{{L}}, or a range")
    is_match = unicodedata.category(character).startswith(category) == (escape["sign"] == "p")
    return r"\d" if character.isdecimal() == is_match else r"\D"
