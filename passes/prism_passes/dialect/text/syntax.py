"""onnx-mlir's custom syntax, to and from the generic form that MLIR parses for unregistered operations.

Rewrites keep every line break, so that diagnostics point into the user's file.
"""

import json
import math
import re
from bisect import bisect_left
from dataclasses import dataclass

import numpy as np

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
        elif (match["alias"] or "")[1:].isdigit() and len(match["alias"]) > len(f"#{limits.MOST_NODES}"):
            problem = "no operator has so many results"  # MLIR would make room for them all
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


CUSTOM_SYNTAX = ("onnx.ConstantOfShape", "onnx.Constant", "onnx.Return", "onnx.Yield")

_SPACE = re.compile(SPACE)
_TYPE_NAME = re.compile(r"!?[\w.]+")
_OPERANDS = re.compile(r"%[^\s,:]++(?:\s*+,\s*+%[^\s,:]++)*+(?=\s*+:)")
_HEX_BOOLS = r'dense<(?P<hex>"0x[0-9A-Fa-f]*+")>\s*+:\s*+tensor<(?P<dims>(?:[0-9]{1,18}x){1,64})i1>'
_DISPOSABLE = r"(?P<disposable>#onnx\.dense_disposable<\s*+[0-9]++\s*+:)"
_START = re.compile(
    rf"{_HEX_BOOLS}|{_DISPOSABLE}|{SKIPPED}"
    rf"|(?<![\w.!#%@$-])(?:(?P<custom>{'|'.join(map(re.escape, CUSTOM_SYNTAX))})(?![\w.]|\s*+=)"
    r"|(?P<location>loc)(?=\s*+\())|(?<=\))\s*+(?P<properties><\{)"
    r"|(?P<name>[%@^][A-Za-z0-9_$.-]*+[^\x00-\x7f](?:[A-Za-z0-9_$.-]|[^\x00-\x7f])*+)"
)
_GENERIC_CONSTANT = re.compile(
    r'= "onnx\.Constant"\(\) \{value = (dense.*> : (tensor<[^"]*>))\} : \(\) -> \2(?=$| loc)', re.M
)
_GENERIC_TERMINATOR = re.compile(r'^( *)"(onnx\.(?:Return|Yield))"\((%.*)\) : \((.*)\) -> \(\)(?=$| loc)', re.M)

_Edit = tuple[int, int, str]


def to_custom(text: str) -> str:
    return _GENERIC_TERMINATOR.sub(r"\1\2 \3 : \4", _GENERIC_CONSTANT.sub(r"= onnx.Constant \1", text))


def with_bools_as_lists(text: str) -> str:
    """onnx-mlir's LLVM packs eight booleans into a byte, and ours writes one. Both read lists."""

    def listed(match: re.Match[str]) -> str:
        bools = np.frombuffer(bytes.fromhex(match["hex"][3:-1]), bool).reshape(_shape(match))
        return f"dense<{json.dumps(bools.tolist())}> : tensor<{match['dims']}i1>"

    return re.sub(_HEX_BOOLS, listed, text)


@dataclass(frozen=True)
class Generic:
    """A text in generic form, and the edits that made it from the user's."""

    text: str
    original: str
    edits: list[_Edit]

    def original_place(self, place: Place) -> Place:
        """MLIR counts the bytes of the edited line, and a user the characters of their own."""
        if place.line is None or place.column is None:
            return place
        *before, line = self.text.split("\n", place.line)[: place.line]
        column = len(line.encode()[: place.column - 1].decode(errors="ignore"))
        position = sum(map(len, before)) + len(before) + column
        for start, end, replacement in self.edits:
            if position < start:
                break
            position = start if position < start + len(replacement) else position + end - start - len(replacement)
            if position == start:
                break
        return Place(place.file, place.line, position - self.original.rfind("\n", 0, position))


def to_generic(text: str, file: str) -> Generic:
    scanner = _Scanner(text, file)
    edits: list[_Edit] = []
    for match in _START.finditer(text):
        if match["hex"]:
            edits += _unpack_bits(match)
        elif match["disposable"]:
            edits.append((*match.span(), "dense<"))
        elif match["name"]:
            edits.append((*match.span(), _ascii_name(match["name"])))
        elif match["location"]:
            edits += scanner.without_location(*match.span())
        elif match["properties"]:
            edits += scanner.properties_as_attributes(match.start("properties"))
        elif match["custom"]:
            edits.append((match.start(), match.end(), f'"{match["custom"]}"'))
            if match["custom"] == "onnx.Constant":
                edits += scanner.constant(match.end())
            elif match["custom"] != "onnx.ConstantOfShape":
                edits += scanner.terminator(match.end())
    pieces, position, made = [], 0, []
    for start, end, replacement in sorted(edits, key=lambda edit: edit[:2]):
        if start >= position:
            made.append((start, end, replacement + "\n" * text.count("\n", start, end)))
            pieces += [text[position:start], made[-1][2]]
            position = end
    return Generic("".join([*pieces, text[position:]]), text, made)


def _ascii_name(name: str) -> str:
    """MLIR takes other characters only in quotes, which a value or a block cannot have."""
    sigil, word = name[0], name[1:]
    return f'@"{word}"' if sigil == "@" else f"{sigil}${word.encode('punycode').decode()}"


def _shape(match: re.Match[str]) -> list[int]:
    return [int(size) for size in match["dims"].split("x")[:-1]]


def _unpack_bits(match: re.Match[str]) -> list[_Edit]:
    digits, count = match["hex"][3:-1], math.prod(_shape(match))
    if digits.upper() == "FF":  # a splat
        return [(*match.span("hex"), "true")]
    if len(digits) != (count + 7) // 8 * 2:
        return []
    bits = np.unpackbits(np.frombuffer(bytes.fromhex(digits), np.uint8), count=count, bitorder="little")
    return [(*match.span("hex"), f'"0x{bits.tobytes().hex()}"')]


def _on_one_line(text: str) -> str:
    """Edits inside what is moved are lost, so constants are respelled here too."""

    def rewritten(match: re.Match[str]) -> str:
        for _, _, replacement in _unpack_bits(match) if match["hex"] else ():
            return match[0].replace(match["hex"], replacement)
        return "dense<" if match["disposable"] else "" if match[0].startswith("//") else match[0]

    return re.sub(f"{_HEX_BOOLS}|{_DISPOSABLE}|{SKIPPED}", rewritten, text).replace("\n", " ").strip()


class _Scanner:
    """Finds the edits for one construct. On malformed text it finds none, and leaves the error to MLIR."""

    def __init__(self, text: str, file: str) -> None:
        self._text = text
        self._group_ends = bracket_groups(text, file)
        self._moved_until = 0

    def without_location(self, start: int, end: int) -> list[_Edit]:
        """An error must point into this text, and not into what the text was made from."""
        is_alias = self._text[max(start - 8, 0) : start].rstrip().endswith("=")
        group_end = self._skip_group(end, "(")
        return [] if group_end == end else [(start, group_end, "loc(unknown)" if is_alias else "")]

    def constant(self, position: int) -> list[_Edit]:
        start = self._skip_space(position)
        is_short = not self._text.startswith(("{", ":"), start)
        value_end = self._skip_type(start) if is_short else self._skip_group(start, "{")
        colon = self._skip_space(value_end)
        if not self._text.startswith(":", colon):
            return []
        if not is_short:
            return [(position, position, "()"), (colon, colon + 1, ": () ->")]
        end = self._skip_type(colon + 1)
        name = "sparse_value" if self._text.startswith("sparse", start) else "value"
        result = _on_one_line(self._text[colon + 1 : end])
        return [(position, position, f"() {{{name} ="), (end, end, f"}} : () -> {result}")]

    def terminator(self, position: int) -> list[_Edit]:
        attributes_end = self._skip_group(position, "{")
        operands = _OPERANDS.match(self._text, self._skip_space(attributes_end))
        if operands is None:
            return [(position, attributes_end, "() : () -> ()")]
        colon = self._skip_space(operands.end())
        end = self._skip_type(colon + 1)
        while self._text.startswith(",", comma := self._skip_space(end)):
            end = self._skip_type(comma + 1)
        return [(position, attributes_end, "("), (colon, colon + 1, ") : ("), (end, end, ") -> ()")]

    def properties_as_attributes(self, start: int) -> list[_Edit]:
        """The bindings cannot list the properties of an unregistered operation."""
        end = self._skip_group(start, "<")
        if end == start or start < self._moved_until:
            return []
        self._moved_until = end
        after_regions = self._skip_group(end, "(")
        dictionary = self._skip_space(after_regions)
        entries = _on_one_line(self._text[start + 2 : end - 2])
        if not self._text.startswith("{", dictionary):
            return [(start, end, ""), (after_regions, after_regions, f" {{{entries}}}")]
        is_empty = self._text.startswith("}", self._skip_space(dictionary + 1))
        return [(start, end, ""), (dictionary + 1, dictionary + 1, entries + ("" if is_empty or not entries else ", "))]

    def _skip_space(self, position: int) -> int:
        match = _SPACE.match(self._text, position)
        return match.end() if match else position

    def _skip_group(self, position: int, bracket: str) -> int:
        start = self._skip_space(position)
        return self._group_ends.get(start, position) if self._text.startswith(bracket, start) else position

    def _skip_type(self, position: int) -> int:
        name = _TYPE_NAME.match(self._text, self._skip_space(position))
        return self._skip_group(name.end(), "<") if name else position
