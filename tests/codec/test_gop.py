"""GOP scheduling and reference slot allocation."""

import random

import pytest

from mlvcd import FormatError
from mlvcd.codec.gop import KEYFRAME, MARK, RECOVERY, Gop, GopScheduler
from mlvcd.codec.references import SLOT_COUNT, ZERO_SLOT, QualityOffsets, ReferenceBuffer

LETTERS = {KEYFRAME: "I", 0: "p", MARK: "M", MARK | RECOVERY: "R"}
OFFSETS = QualityOffsets((12, 0, 6, 0, 6, 0, 6, 0), 16)


@pytest.mark.parametrize(
    ("gop", "script", "types"),
    [
        (Gop(4), "xxxxxxxxx", "IpppIpppI"),
        (Gop(0), "xxxxxxxxx", "Ipppppppp"),
        (Gop(1), "xxx", "III"),
        (Gop(4), "xx!xxxxx", "IpIpppIp"),  # a forced keyframe restarts the GOP
        (Gop(4), "xx-xxx", "Ip-pIp"),  # drops count
        (Gop(4), "xxx--xxxxx", "Ipp--IpppI"),  # the keyframe goes to the next coded frame
        (Gop(4), "--xx", "--Ip"),
        (Gop(0, 2, 4), "xxxxxxxxxx", "IpMpRpppRp"),
        (Gop(0, 0, 3), "xxxxxxx", "IppMppR"),  # a keyframe is never marked
        (Gop(0, 5, 2), "xxxxxxxxx", "IppppMRpR"),
        (Gop(0, 2, 4), "xx-xxxx---xx", "Ip-MRpp---Rp"),  # a mark goes to the next coded frame
        (Gop(6, 2, 4), "xxxxxxxxxxx", "IpMpRpIpMpR"),  # a keyframe empties the long-term slot
        (Gop(0, 2, 0), "xxxx", "Ippp"),
    ],
)
def test_frame_types_follow_the_gop(gop, script, types):
    """In `script`, x is a coded frame, - a dropped frame and ! a forced keyframe."""
    scheduler, result = GopScheduler(gop), ""
    for step in script:
        if step == "-":
            scheduler.skip_frames(1)
            result += "-"
            continue
        scheduler.is_keyframe_requested |= step == "!"
        flags = scheduler.get_next_flags()
        scheduler.commit_frame(flags)
        result += LETTERS[flags]
    assert result == types


def test_q_shift_and_memory_reset_count_coded_frames_since_the_keyframe():
    references, rows, resets = ReferenceBuffer(OFFSETS), [], []
    for number, flags in enumerate([KEYFRAME, MARK, 0, MARK | RECOVERY, *[0] * 15, KEYFRAME, 0]):
        request = references.create_request(flags, 62)
        references.commit(flags, request)
        rows.append(request.quality_row)
        resets += [number] * request.clear_memory
    assert rows == [71, 62, 68, 62, 68, 62, 68, 62] * 2 + [71, 62, 68, 71, 62]
    assert resets == [0, 16, 19]


@pytest.mark.parametrize("seed", range(10))
def test_source_slot_is_intact_after_failed_inferences(seed):
    rng, references = random.Random(seed), ReferenceBuffer(OFFSETS)
    slots, previous, long_term = {ZERO_SLOT: "zeros"}, None, None
    for number in range(500):
        choices = [KEYFRAME] + [0, 0, MARK] * bool(previous) + [RECOVERY, MARK | RECOVERY] * bool(long_term)
        flags = rng.choice(choices)
        request = references.create_request(flags, 0)
        assert request.target in range(SLOT_COUNT)
        slots[request.target] = "corrupt"
        assert slots[request.source] == (
            "zeros" if flags & KEYFRAME else long_term if flags & RECOVERY else previous
        )
        if rng.random() < 0.7:
            references.commit(flags, request)
            previous = slots[request.target] = f"frame {number}"
            long_term = previous if flags & MARK else None if flags & KEYFRAME else long_term


def test_missing_keyframe_and_missing_ltr_are_rejected():
    references = ReferenceBuffer(OFFSETS)
    with pytest.raises(FormatError, match="no keyframe"):
        references.create_request(0, 0)
    for flags in (KEYFRAME, MARK, KEYFRAME):
        references.commit(flags, references.create_request(flags, 0))
    with pytest.raises(FormatError, match="no long-term reference"):
        references.create_request(RECOVERY, 0)
