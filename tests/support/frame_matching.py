"""Identifies decoded frames. A PSNR floor alone cannot, since adjacent demo frames score 32 to 34 dB."""

from mlvcd.tools.evaluation.metrics import compute_psnr


def assert_matches_source(picture, sources, expected_index, min_psnr):
    scores = [compute_psnr(picture, source) for source in sources]
    assert scores.index(max(scores)) == expected_index
    assert scores[expected_index] > min_psnr
