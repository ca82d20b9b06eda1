"""Regular expression search without backtracking, for untrusted text.

`re` can take exponential time, holds the GIL meanwhile, and has no timeout. This module advances all alternatives
together, one character at a time (Thompson's algorithm). Time is linear in the text, except with lookarounds and
backreferences, which the caller's deadline bounds.
"""

from collections.abc import Callable

from .pattern_parser import (
    FORWARD,
    Alternation,
    Anchor,
    Character,
    Concatenation,
    Group,
    Lookaround,
    Node,
    Repetition,
    parse_pattern,
)

type _Frame = tuple[Node, int, _Frame] | None
"""A stack frame of the search: a node, the number of its completed steps, and the next frame.

None means that the pattern has matched.
"""
type _Captures = frozendict[Group, range]
type _State = tuple[_Frame, _Captures]
"""One alternative of the search: the remaining pattern, and the text ranges that groups have captured."""


def search_pattern(pattern: str, text: str, check_deadline: Callable[[], None]) -> bool:
    """Return whether `pattern` matches anywhere in `text`. `check_deadline` is called at each step, and may raise."""
    initial_state: _State = ((parse_pattern(pattern), 0, None), frozendict())
    return _PatternSearch(text, FORWARD, check_deadline).find_match(initial_state, 0, is_anchored=False)


class _PatternSearch:
    """A nondeterministic finite automaton (NFA) simulation that scans `text` in `direction`."""

    def __init__(self, text: str, direction: int, check_deadline: Callable[[], None]) -> None:
        self._text = text
        self._direction = direction
        self._check_deadline = check_deadline

    def find_match(self, initial_state: _State, position: int, *, is_anchored: bool) -> bool:
        """Return whether the pattern in `initial_state` matches the text, starting at the index `position`.

        If `is_anchored` is False, the match may also start at any later index.
        """
        states = [initial_state]
        while states and 0 <= position <= len(self._text):
            index = position if self._direction == FORWARD else position - 1
            character = self._text[index] if 0 <= index < len(self._text) else ""
            next_states = [] if is_anchored else [initial_state]
            visited: set[_State] = set()
            while states:
                state = states.pop()
                if state[0] is None:
                    return True
                if state not in visited:
                    visited.add(state)
                    self._check_deadline()
                    self._advance_state(state, position, character, states, next_states)
            states = next_states
            position += self._direction
        return False

    def _advance_state(
        self, state: _State, position: int, character: str, states: list[_State], next_states: list[_State]
    ) -> None:
        """Append the successors of `state` at the text index `position` to `next_states` or `states`.

        A successor that consumes `character` is appended to `next_states`, and any other successor to `states`.
        """
        frame, captures = state
        assert frame is not None
        node, progress, continuation = frame
        if isinstance(node, Character):
            if character and node.match_character(character):
                next_states.append((continuation, captures))
        elif isinstance(node, Repetition):
            if progress >= node.minimum:
                states.append((continuation, captures))
            if node.maximum is None or progress < node.maximum:
                count = min(progress + 1, node.maximum or node.minimum)  # saturates, so that equal states merge
                states.append(((node.body, 0, (node, count, continuation)), captures))
        elif isinstance(node, Concatenation):
            if progress < len(node.items):
                item = node.items[progress if self._direction == FORWARD else -1 - progress]
                continuation = (item, 0, (node, progress + 1, continuation))
            states.append((continuation, captures))
        elif isinstance(node, Alternation):
            states += [((branch, 0, continuation), captures) for branch in node.branches]
        elif isinstance(node, Anchor):
            if node.expression.match(self._text, position):
                states.append((continuation, captures))
        elif isinstance(node, Lookaround):
            search = _PatternSearch(self._text, node.direction, self._check_deadline)
            is_match = search.find_match(((node.body, 0, None), captures), position, is_anchored=True)
            if is_match != node.is_negated:
                states.append((continuation, captures))
        elif isinstance(node, Group):
            if not node.is_referenced:
                states.append(((node.body, 0, continuation), captures))
            elif progress == 0:
                states.append(((node.body, 0, (node, 1, continuation)), captures | {node: range(position, position)}))
            else:
                start, stop = sorted((captures[node].start, position))  # a lookbehind reaches the end first
                states.append((continuation, captures | {node: range(start, stop)}))
        else:  # a backreference
            indexes = captures.get(node.group, range(0))[:: self._direction]
            if progress == len(indexes):
                states.append((continuation, captures))
            elif character == self._text[indexes[progress]]:
                next_states.append(((node, progress + 1, continuation), captures))
