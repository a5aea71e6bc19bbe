"""Which slots count. Each faulty slot gets the first fault that applies."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from recallbench.scoring.id_keys import short_hashes
from recallbench.scoring.matching import earlier_equals, padding_hashes
from recallbench.scoring.slots import Ints, Mask, Slots

SLOT_FAULTS = ("unknown", "deleted", "stale", "ineligible", "duplicate")
FAULTS = (*SLOT_FAULTS, "short")
# Up to this width, comparing every pair of columns is quicker than sorting each row.
_NARROW = 20

# Given the slots that are still valid, says which slots have one fault.
FaultTest = Callable[[Mask], Mask]


@dataclass(frozen=True, eq=False)
class CheckedSlots:
    valid: Mask
    # A fault that was not tested for is left out.
    faults: Mapping[str, Mask]


def check_slots(slots: Slots, tests: Mapping[str, FaultTest]) -> CheckedSlots:
    """Apply the tests in the order of SLOT_FAULTS. The test for duplicates needs no corpus, so it is always made."""
    tests = {**tests, "duplicate": lambda valid: _repeated(slots.keys, valid)}
    valid, faults = slots.filled.copy(), {}
    for fault in SLOT_FAULTS:
        if fault in tests:
            faults[fault] = tests[fault](valid) & valid
            valid ^= faults[fault]
    return CheckedSlots(valid, faults)


def _repeated(keys: Ints, valid: Mask) -> Mask:
    """Valid slots whose document is in an earlier valid slot."""
    repeated = np.zeros(keys.shape, np.bool_)
    if len(suspects := _suspects(keys, valid)):
        keys, valid = keys.take(suspects, axis=0), valid.take(suspects, axis=0)
        hashes = np.where(valid, short_hashes(keys), padding_hashes(keys.shape[1]))

        def are_equal(rows: Ints, earlier: Ints, later: Ints) -> Mask:
            return np.asarray((keys[rows, earlier] == keys[rows, later]) & valid[rows, earlier] & valid[rows, later])

        rows, _, columns = earlier_equals([hashes], are_equal)
        repeated[suspects.take(rows), columns] = True
    return repeated


def _suspects(keys: Ints, valid: Mask) -> Ints:
    """The rows in which two valid keys share their low half. That is quick to see, and clears nearly every answer."""
    low_halves, others = keys.astype(np.int32, order="C"), np.flatnonzero(~valid)
    low_halves.ravel()[others] = ~others
    if keys.shape[1] > _NARROW:
        low_halves.sort(axis=1)
        return np.flatnonzero((low_halves[:, 1:] == low_halves[:, :-1]).any(axis=1))
    columns, found = low_halves.T.copy(), np.zeros(len(keys), np.bool_)
    for place in range(1, len(columns)):
        found |= (columns[:place] == columns[place]).any(axis=0)
    return np.flatnonzero(found)
