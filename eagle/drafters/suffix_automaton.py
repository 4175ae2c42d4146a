"""A suffix automaton, which finds the longest suffix of a growing text that occurred before.

Each *state* stands for the substrings that end at exactly the same positions of the text. Those
substrings are suffixes of each other, down to some length. A state's *suffix link* leads to the
state of the next shorter suffix, which ends at more positions. Following the link from the whole
text's state therefore gives the longest suffix that occurs more than once. That suffix is called
the *match*.

Appending a token takes amortized constant time, and n tokens make fewer than 2n states.
"""

_EMPTY = 0  # This is the state of the empty string.
_NO_STATE = -1  # The empty string has no shorter suffix, so this is its suffix link.


class SuffixAutomaton:
    """An index of one growing text. It finds the text's match, and the tokens that followed it."""

    def __init__(self) -> None:
        self.text: list[int] = []
        self.match_length = 0
        self._match_end = 0  # This is the position just after the match's earlier occurrence.

        # These four lists are indexed by state. `_transitions` maps a token to the next state, and
        # `_links` holds the suffix link. `_lengths` is the length of the state's longest substring,
        # and `_ends` is a position where its substrings end.
        self._transitions: list[dict[int, int]] = [{}]
        self._links = [_NO_STATE]
        self._lengths = [0]
        self._ends = [0]

        self._last = _EMPTY  # This is the state of the whole text.

    def append(self, token: int) -> None:
        """Add a token to the text, and update the match."""
        self.text.append(token)
        length = len(self.text)
        new_state = self._add_state(transitions={}, link=_EMPTY, length=length, end=length)

        # Go through the old text's suffixes, longest first. Each suffix that was never followed by
        # `token` gets a transition to the new state.
        state = self._last
        while state != _NO_STATE and token not in self._transitions[state]:
            self._transitions[state][token] = new_state
            state = self._links[state]

        # The loop stopped at the longest suffix that was followed by `token` before. That suffix
        # plus `token` is the new match.
        match = _EMPTY if state == _NO_STATE else self._state_of_match(state, token)
        self._links[new_state] = match
        self._last = new_state

        self.match_length = self._lengths[match]
        self._match_end = self._ends[match]
        # If this match comes up again, copy from the present occurrence, because a recent
        # occurrence predicts better than an old one.
        self._ends[match] = length

    def continuation(self, offset: int) -> int:
        """Return the token that came `offset` places after the match's earlier occurrence.

        An offset beyond the end of the text wraps around, which continues a periodic text.
        """
        period = len(self.text) - self._match_end
        return self.text[self._match_end + offset % period]

    def _state_of_match(self, state: int, token: int) -> int:
        """Return the state whose longest substring is s + `token`, creating it if need be.

        Here s is the longest substring of `state`.
        """
        successor = self._transitions[state][token]
        match_length = self._lengths[state] + 1
        if self._lengths[successor] == match_length:
            return successor

        # The successor also holds longer substrings, which do not end at the text's new end. So its
        # shorter substrings move to a clone, and the transitions that led to them are redirected.
        clone = self._add_state(
            transitions=dict(self._transitions[successor]),
            link=self._links[successor],
            length=match_length,
            end=self._ends[successor],
        )
        self._links[successor] = clone
        while state != _NO_STATE and self._transitions[state].get(token) == successor:
            self._transitions[state][token] = clone
            state = self._links[state]
        return clone

    def _add_state(self, transitions: dict[int, int], link: int, length: int, end: int) -> int:
        """Append a state to the four lists, and return its index."""
        self._transitions.append(transitions)
        self._links.append(link)
        self._lengths.append(length)
        self._ends.append(end)
        return len(self._transitions) - 1
