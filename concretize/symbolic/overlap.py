"""Finds the inputs whose memory a write could change behind a reader's back."""

from collections.abc import Sequence


def overlapping(starts: Sequence[int], spans: Sequence[int], written: int) -> int:
    """Both the result and `written` are bit sets of positions in these ranges of bytes.

    Ranges that touch through a chain of others count as overlapping too, which is safe.
    """
    found = cluster = 0
    end = -1
    for start, position in sorted(zip(starts, range(len(starts)))):
        if start >= end:
            cluster = 1 << position
            end = start + spans[position]
        else:
            cluster |= 1 << position
            end = max(end, start + spans[position])
            if cluster & written:
                found |= cluster
    return found
