"""The loss of connectionist temporal classification: a sum over all alignments, one frame at a time."""

import math
from collections.abc import Sequence
from typing import Any

from prism_passes.autodiff.options import require_count
from prism_passes.dialect.types import INT64, TensorType
from prism_passes.errors import UsageError
from prism_passes.rewrite import Size, Tensor, arange, concat, constant, full, op
from prism_passes.rewrite.trace import recur

_NEVER = -1e30
"""Stands for minus infinity, whose gradient would be NaN."""


def inputs(scores: TensorType, *, batch_first: Any, input_lengths: bool, **_: Any) -> dict[str, TensorType]:
    if scores.rank != 3 or not isinstance(batch_first, bool):
        raise UsageError("ctc needs [batch, time, classes] and batch_first=true, or [time, batch, classes] and false")
    batch = scores.size(0 if batch_first else 1)
    lengths = {"input_lengths": TensorType(INT64, (batch,))} if input_lengths else {}
    return {"labels": TensorType(INT64, (batch, None)), **lengths}


def loss(
    scores: Tensor,
    labels: Tensor,
    lengths: Tensor | None = None,
    *,
    batch_first: Any,
    blank: int = 0,
    input_lengths: bool = False,
    zero_infinity: bool = False,
    reduction: str = "mean",
) -> Tensor:
    """Each row of labels is filled up with negative numbers. One with a gap, or a blank, has a loss of NaN."""
    require_count("blank", blank, least=0)
    log_prob = (scores.swap(0, 1) if batch_first else scores).log_softmax(2)
    (frames, batch, _), room = log_prob.shape, labels.size(1)
    labels = labels.reshape([batch, room])
    counts = (labels > -1).cast(INT64).sum(1)
    is_odd = op.Equal(labels, blank) | op.Xor(labels > -1, arange(room) < counts)

    # A place is a label, or one of the blanks before, between and after them.
    places = arange(2 * room + 1)
    filled = concat([op.Where(labels > -1, labels, blank), full([batch, 1], blank, INT64)], 1)
    symbols = op.Where(op.Mod(places, 2) > 0, op.Gather(filled, places // 2, axis=1), blank)
    emitted = op.GatherElements(log_prob, symbols.expand([frames, *symbols.shape]), axis=2)
    emitted = op.Where(emitted < _NEVER, _NEVER, emitted)

    def earlier(x: Tensor, steps: int, otherwise: float) -> Tensor:
        return op.Pad(x, [0, steps, 0, 0], otherwise).slice(1, 0, -steps)

    may_skip = ~op.Equal(symbols, earlier(symbols, 2, blank))

    def turn(frame: Size, state: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        (before,) = state
        ways = before, earlier(before, 1, _NEVER), op.Where(may_skip, earlier(before, 2, _NEVER), _NEVER)
        after = _log_sum_exp(ways) + op.Gather(emitted, frame)
        return [after if lengths is None else op.Where(frame < lengths.unsqueeze(1), after, before)], []

    start = op.Where(places > 0, constant(_NEVER, log_prob.dtype), 0).expand(symbols.shape)
    (last,), _ = recur(frames, [start], turn, [])
    ends = (op.GatherElements(each, 2 * counts, axis=1).squeeze(1) for each in (last, earlier(last, 1, _NEVER)))
    total = _log_sum_exp(list(ends))
    losses = op.Where(total < _NEVER / 2, 0.0 if zero_infinity else math.inf, -total)
    is_bad = is_odd.cast(INT64).sum(1, keepdims=False) > 0
    losses = op.Where(is_bad if lengths is None else is_bad | (lengths > frames), math.nan, losses)
    if reduction == "mean":
        return (losses / op.Max(counts.squeeze(1).cast(losses.dtype), 1)).mean(keepdims=False)
    return losses if reduction == "none" else losses.sum(keepdims=False)


def _log_sum_exp(terms: Sequence[Tensor]) -> Tensor:
    total: Tensor = op.ReduceLogSumExp(concat([x.unsqueeze(0) for x in terms], 0), [0], keepdims=0)
    return total
