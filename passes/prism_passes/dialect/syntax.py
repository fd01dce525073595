"""onnx-mlir's custom syntax, to and from the generic form that MLIR parses for unregistered operations.

Rewrites keep every line break, so that diagnostics point into the user's file.
"""

import re

import numpy as np

from prism_passes.errors import Diagnostic, ModelError, Place

DEEPEST_NESTING = 100
"""MLIR's parser recurses without a limit, and overflows a small stack at about twice this."""

_STRING = r'"(?:[^"\\\n]++|\\.)*+"'
_SKIPPED = rf"{_STRING}|//[^\n]*|->"
_BRACKET = re.compile(rf"{_SKIPPED}|(?P<open>[(\[{{<])|(?P<close>[)\]}}>])")
_SPACE = re.compile(r"(?:\s++|//[^\n]*+)*+")
_TYPE_NAME = re.compile(r"!?[\w.]+")
_OPERANDS = re.compile(r"%[\w.$#-]+(?:\s*,\s*%[\w.$#-]+)*(?=\s*:)")
_START = re.compile(
    rf'(?P<bits>dense<"0x(?P<hex>[0-9A-Fa-f]*)">\s*:\s*tensor<(?P<dims>(?:\d+x)+)i1>)|{_SKIPPED}'
    r"|(?<![\w.!#%@])(?P<custom>onnx\.(?:ConstantOfShape|Constant|Return|Yield))(?![\w.])|(?<=\))\s*(?P<properties><\{)"
)
_GENERIC_CONSTANT = re.compile(r'= "onnx\.Constant"\(\) \{value = (dense<.*> : (tensor<[^"]*>))\} : \(\) -> \2$', re.M)
_GENERIC_TERMINATOR = re.compile(r'^( *)"(onnx\.(?:Return|Yield))"\((%.*)\) : \((.*)\) -> \(\)$', re.M)

_Edit = tuple[int, int, str]


def to_custom(text: str) -> str:
    return _GENERIC_TERMINATOR.sub(r"\1\2 \3 : \4", _GENERIC_CONSTANT.sub(r"= onnx.Constant \1", text))


def to_generic(text: str, file: str) -> str:
    scanner = _Scanner(text, file)
    edits: list[_Edit] = []
    for match in _START.finditer(text):
        if match["bits"]:
            edits += _unpack_bits(match)
        elif match["properties"]:
            edits += scanner.properties_as_attributes(match.start("properties"))
        elif match["custom"]:
            edits.append((match.start(), match.end(), f'"{match["custom"]}"'))
            if match["custom"] == "onnx.Constant":
                edits += scanner.constant(match.end())
            elif match["custom"] != "onnx.ConstantOfShape":
                edits += scanner.terminator(match.end())
    pieces, position = [], 0
    for start, end, replacement in sorted(edits, key=lambda edit: edit[:2]):
        if start >= position:
            pieces += [text[position:start], replacement, "\n" * text.count("\n", start, end)]
            position = end
    return "".join([*pieces, text[position:]])


def _unpack_bits(match: re.Match[str]) -> list[_Edit]:
    """onnx-mlir's LLVM packs eight booleans into a byte, and ours reads one."""
    count = np.prod([int(size) for size in match["dims"].split("x")[:-1]], dtype=object)
    if len(match["hex"]) != (count + 7) // 8 * 2:
        return []
    bits = np.unpackbits(np.frombuffer(bytes.fromhex(match["hex"]), np.uint8), count=count, bitorder="little")
    return [(*match.span("hex"), bits.tobytes().hex())]


class _Scanner:
    """Finds the edits for one construct. On malformed text it finds none, and leaves the error to MLIR."""

    def __init__(self, text: str, file: str) -> None:
        self._text = text
        self._group_ends: dict[int, int] = {}
        opened: list[int] = []
        for match in _BRACKET.finditer(text):
            if match["close"] and opened:
                self._group_ends[opened.pop()] = match.end()
            elif match["open"]:
                opened.append(match.start())
            if len(opened) > DEEPEST_NESTING:
                before = text[: match.start()]
                place = Place(file, before.count("\n") + 1, len(before) - before.rfind("\n"))
                raise ModelError(Diagnostic(place, f"brackets nest deeper than the limit of {DEEPEST_NESTING}"))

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
        result = " ".join(self._text[colon + 1 : end].split())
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
        after_regions = self._skip_group(end, "(")
        dictionary = self._skip_space(after_regions)
        entries = self._text[start + 2 : end - 2].replace("\n", " ").strip()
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
