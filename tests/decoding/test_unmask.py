import math

from hypothesis import given
from hypothesis import strategies as st

from lfm2_diffusion.decoding.unmask import EvenPace, pick_slots

CONFIDENCE = st.dictionaries(st.integers(0, 24), st.floats(0, 1), min_size=1)
BUDGET, THRESHOLD = st.integers(1, 30), st.floats(0, 1)


def picked(confidence, budget, threshold, order, neighbour_rule):
    ranked = sorted(confidence, key=lambda slot: (-confidence[slot], slot) if order == "confidence" else slot)
    sure = {slot for slot, value in confidence.items() if threshold < 1 and value >= threshold}
    return pick_slots(ranked, sure, EvenPace(budget).quota(len(ranked)), neighbour_rule, order == "left_to_right")


def test_the_neighbour_rule_by_example():
    confidence = {0: 0.95, 1: 0.99, 2: 0.97, 3: 0.92, 4: 0.2, 5: 0.3}
    assert picked(confidence, 6, 0.9, "confidence", True) == [1, 3]
    assert picked(confidence, 2, 0.9, "confidence", True) == [1, 3, 5]
    assert picked(confidence, 1, 0.9, "confidence", True) == [0, 1, 2, 3, 4, 5]
    assert picked(confidence, 6, 0.9, "confidence", False) == [0, 1, 2, 3]
    assert picked({3: 1.0, 5: 1.0, 7: 1.0}, 3, 1.0, "confidence", True) == [3]


@given(CONFIDENCE, BUDGET, THRESHOLD, st.booleans())
def test_the_surest_is_taken_and_the_quota_met(confidence, budget, threshold, neighbour_rule):
    taken = picked(confidence, budget, threshold, "confidence", neighbour_rule)
    quota = math.ceil(len(confidence) / budget)
    assert taken == sorted(set(taken) & confidence.keys()) and len(taken) >= quota
    assert max(confidence[slot] for slot in taken) == max(confidence.values())
    if len(taken) > quota:
        assert all(confidence[slot] >= threshold for slot in taken)
        assert not neighbour_rule or not any(slot + 1 in taken for slot in taken)


@given(CONFIDENCE, BUDGET, THRESHOLD)
def test_left_to_right_leaves_no_gap(confidence, budget, threshold):
    taken = picked(confidence, budget, threshold, "left_to_right", True)
    assert taken == sorted(confidence)[: len(taken)] and len(taken) * budget >= len(confidence)


def test_left_to_right_obeys_the_neighbour_rule():
    confidence = {0: 0.99, 1: 0.99, 3: 0.99, 4: 0.99}
    assert picked(confidence, 4, 0.9, "left_to_right", False) == [0, 1, 3, 4]
    assert picked(confidence, 4, 0.9, "left_to_right", True) == [0]
    assert picked(confidence, 2, 0.9, "left_to_right", True) == [0, 1, 3]
