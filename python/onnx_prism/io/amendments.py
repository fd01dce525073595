"""What a model has that its text cannot say, found by reading the text back, and kept in comments at its end.

An amendment sets one field. It names the field's place by names rather than positions, and holds a checksum of what it
replaces. So it finds its place in a text that someone has edited, and gives way to an edit of that very field.
"""

import json
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from google.protobuf import json_format
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet
from onnx import (
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    OperatorSetIdProto,
    StringStringEntryProto,
    TensorProto,
    numpy_helper,
)

from onnx_prism.io.model import DATA_FIELDS
from prism_passes.errors import ModelError, Place, Refusal

_MARK = "onnx-prism amends "
_LINE = re.compile(f"{_MARK}(.*)")
_WHOLE_FIELDS = ("type", "metadata_props")


class Amendment(NamedTuple):
    path: list[str]
    """Fields, each list among them followed by the name of an entry."""
    checksum: int
    value: Any
    """As protobuf's JSON has it. In a list of messages, a name stands for the entry that is there already."""

    def __str__(self) -> str:
        return ".".join(self.path)


def between(read: Message, wanted: Message, path: Sequence[str] = ()) -> Iterator[Amendment]:
    """What turns one into the other, inner fields first."""
    if read == wanted:
        return
    if len(UnknownFieldSet(wanted)):
        raise Refusal(f"{'.'.join(path) or 'the model'} has fields that the installed onnx does not know")
    skipped = DATA_FIELDS if isinstance(wanted, TensorProto) and _have_equal_elements(read, wanted) else ()
    for field in (field for field in wanted.DESCRIPTOR.fields if field.name not in skipped):
        old, new, place = getattr(read, field.name), getattr(wanted, field.name), [*path, field.name]
        if repr(old) == repr(new) if field.type == field.TYPE_FLOAT else old == new:  # for NaN and -0.0
            continue
        has_parts = field.message_type is not None and field.name not in _WHOLE_FIELDS
        if has_parts and not field.is_repeated and read.HasField(field.name) and wanted.HasField(field.name):
            yield from between(old, new, place)
        elif has_parts and field.is_repeated and (olds := _by_name(old)) and (news := _by_name(new)):
            same = {name for name in olds.keys() & news.keys() if _call(olds[name]) == _call(news[name])}
            for name in filter(same.__contains__, news):
                yield from between(olds[name], news[name], [*place, name])
            if list(olds) != list(news) or len(same) < len(news):
                entries = [name if name in same else _as_json(entry) for name, entry in news.items()]
                yield Amendment(place, _checksum(read, field, entries), entries)
        else:
            value = _as_json(_only(wanted, field)).get(field.name)
            yield Amendment(place, _checksum(read, field, value), value)


def as_comments(amendments: Iterable[Amendment], opener: str) -> str:
    return "".join(f"{opener} {_MARK}{json.dumps(amendment)}\n" for amendment in amendments)


def are_in(text: str) -> bool:
    return _MARK in text


def apply(text: str, model: ModelProto, file: str) -> None:
    """Those in the text's comments. All are checked against the model as it was read."""
    lists: dict[tuple[str, ...], dict[str, Message]] = {}
    due = []
    try:
        for line in _LINE.finditer(text):
            if text[text.rfind("\n", 0, line.start()) + 1 : line.start()].strip() not in ("#", "//"):
                continue
            path, checksum, value = json.loads(line[1])
            if (owner := _owner(model, path, lists)) is not None:
                field = owner.DESCRIPTOR.fields_by_name[path[-1]]
                due += [(line, owner, field, value)] if _checksum(owner, field, value) == checksum else []
        for line, owner, field, value in due:  # noqa: B007  (the error names the line)
            _set(owner, field, value)
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError, json_format.ParseError):
        problem = "this comment holds a part of the model, and is damaged; restore it, or delete the line"
        raise ModelError.at(Place.in_text(file, text, line.start()), problem) from None


def _have_equal_elements(*tensors: Any) -> bool:
    """However they are stored. Text does not tell one NaN from another."""
    if any(tensor.data_location == TensorProto.EXTERNAL for tensor in tensors):
        return False
    try:
        a, b = (numpy_helper.to_array(tensor).ravel() for tensor in tensors)
    except (KeyError, TypeError, ValueError):
        return False
    if a.dtype.kind in "fc":
        a, b = (np.where(np.isnan(parts := x.view(x.real.dtype)), np.nan, parts) for x in (a, b))
    return a.tolist() == b.tolist() if a.dtype == object else a.tobytes() == b.tobytes()


def _name(entry: Any) -> str:
    match entry:
        case NodeProto():
            return str(next(filter(None, entry.output), ""))
        case FunctionProto():
            return f"{entry.domain}:{entry.name}:{entry.overload}"
        case OperatorSetIdProto():
            return entry.domain
        case StringStringEntryProto():
            return entry.key
    return str(getattr(entry, "name", ""))


def _call(entry: Message) -> object:
    """A node that computes in another way is replaced whole or not at all."""
    return isinstance(entry, NodeProto) and (entry.op_type, entry.domain, [*filter(None, entry.input)])


def _by_name(entries: Sequence[Message]) -> dict[str, Message]:
    """Empty where names do not tell them apart."""
    named = {_name(entry): entry for entry in entries}
    return named if len(named) == len(entries) else {}


def _owner(message: Any, path: list[str], lists: dict[tuple[str, ...], dict[str, Message]]) -> Any:
    for depth, step in enumerate(path[:-1]):
        if isinstance(message, Message):
            message = getattr(message, step)
        elif message is not None:
            if (place := tuple(path[:depth])) not in lists:
                lists[place] = _by_name(message)
            message = lists[place].get(step)
    return message


def _as_json(message: Message) -> dict[str, Any]:
    try:
        return json_format.MessageToDict(message, preserving_proto_field_name=True)
    except (TypeError, ValueError, json_format.Error):
        raise Refusal("it holds text that is not UTF-8") from None


def _only(message: Message, field: Any) -> Message:
    is_set = field.is_repeated or message.HasField(field.name)
    try:
        return type(message)(**{field.name: getattr(message, field.name)} if is_set else {})
    except ValueError:
        raise Refusal("it holds text that is not UTF-8") from None


def _checksum(owner: Any, field: Any, value: Any) -> int:
    """Of what the value replaces."""
    if field.name == "value_info":  # an edit to any of these may have made the types stale
        replaced = [*owner.node, *((*owner.input, *owner.initializer) if isinstance(owner, GraphProto) else ())]
    elif field.is_repeated and field.message_type is not None:
        kept, entries = {entry for entry in value or () if isinstance(entry, str)}, getattr(owner, field.name)
        if not kept <= set(map(_name, entries)):
            return -1
        replaced = [entry for entry in entries if _name(entry) not in kept]
    else:
        replaced = [_only(owner, field)]
    checksum = 0
    for message in replaced:
        checksum = zlib.crc32(message.SerializeToString(), checksum)
    return checksum


def _set(owner: Message, field: Any, value: Any) -> None:
    if field.is_repeated and field.message_type is not None:
        olds = _by_name(getattr(owner, field.name))
        owner.ClearField(field.name)
        for entry in value or ():
            added = getattr(owner, field.name).add()
            if isinstance(entry, str):
                added.CopyFrom(olds[entry])
            else:
                json_format.ParseDict(entry, added)
    else:
        owner.ClearField(field.name)
        json_format.ParseDict({} if value is None else {field.name: value}, owner)
