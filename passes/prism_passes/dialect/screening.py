"""What must be refused before MLIR's parser sees it, since that would crash or never finish."""

import re
from bisect import bisect_left

from prism_passes import limits
from prism_passes.errors import ModelError, Place

STRING = r'"(?:[^"\\\n]++|\\.)*+"'
SKIPPED = rf"{STRING}|//[^\n]*+|->"
SPACE = r"(?:\s++|//[^\n]*+)*+"
_TOKEN = re.compile(
    rf"(?P<node>{STRING}(?={SPACE}\()|(?<![!#])onnx\.Constant)|{SKIPPED}|(?P<open>[(\[{{<])|(?P<close>[)\]}}>])"
    rf"|(?P<alias>[#!][\w$.-]++)(?P<defined>{SPACE}=)?"
    r"|(?P<affine>affine_(?:map|set))|(?P<item>\bfunc\.func\b|\bmodule\b)"
)
_OPENING = dict(zip(")]}>", "([{<", strict=True))


def bracket_groups(text: str, file: str) -> dict[int, int]:
    """Where each group of brackets ends, by where it starts. Refuses a text that passes a limit."""
    ends: dict[int, int] = {}
    opened: list[int] = []
    aliases, nodes, affine_maps = _Aliases(), 0, []
    for match in _TOKEN.finditer(text):
        depth = len(opened)
        if match["open"]:
            opened.append(match.start())
            depth += 1
        elif match["close"] and opened and text[opened[-1]] == _OPENING[match["close"]]:
            ends[opened.pop()] = match.end()
        elif match["affine"]:
            affine_maps.append(match.start())
        elif match["defined"] and not opened:
            aliases.begin(match["alias"], match.start())
        elif match["alias"]:
            depth += aliases.use(match["alias"])
        elif (match["item"] or match["node"]) and not opened:
            aliases.begin("", match.start())
        nodes += bool(match["node"])
        aliases.reach(depth)
        if depth > limits.DEEPEST_BRACKETS:
            problem = f"brackets nest deeper than the limit of {limits.DEEPEST_BRACKETS}"
        elif aliases.expansion > limits.LONGEST_ALIAS_EXPANSION:
            problem = f"aliases stand for more than the limit of {limits.LONGEST_ALIAS_EXPANSION:,} characters"
        elif nodes > limits.MOST_NODES:
            problem = f"there are more nodes than the limit of {limits.MOST_NODES:,}; split the model"
        elif "\\" in (match["node"] or ""):  # the bindings abort on a name that is not UTF-8
            problem = "an operator's name cannot hold an escape"
        else:
            continue
        raise ModelError.at(Place.in_text(file, text, match.start()), problem)
    starts = sorted([*ends, *opened]) if affine_maps else []
    for position in affine_maps:
        index = bisect_left(starts, position)
        if index < len(starts) and ends.get(starts[index], len(text)) - position > limits.LONGEST_AFFINE_MAP:
            problem = f"this affine map is longer than the limit of {limits.LONGEST_AFFINE_MAP} characters"
            raise ModelError.at(Place.in_text(file, text, position), problem)
    return ends


class _Aliases:
    """An alias that uses others is deeper and longer than it looks."""

    def __init__(self) -> None:
        self.expansion = 0
        self._depths: dict[str, int] = {}
        self._lengths: dict[str, int] = {}
        self._name, self._start, self._depth, self._expansion_before = "", 0, 0, 0

    def begin(self, name: str, position: int) -> None:
        """End the definition so far, and begin another."""
        self._depths[self._name] = self._depth
        self._lengths[self._name] = position - self._start + self.expansion - self._expansion_before
        self._name, self._start, self._depth, self._expansion_before = name, position, 0, self.expansion

    def use(self, name: str) -> int:
        """Returns its depth."""
        self.expansion += self._lengths.get(name, 0)
        return self._depths.get(name, 0)

    def reach(self, depth: int) -> None:
        self._depth = max(self._depth, depth)
