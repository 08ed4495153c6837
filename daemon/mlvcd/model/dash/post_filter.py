"""The post-filter of `dash`. It is outside the prediction loop, so the encoder never runs it.

It runs at half resolution, so that one kernel serves every position in a block. There are eight channels, the
NPU's alignment: four of Y, one each of U and V, and two of zeros. The frame's q affects only the residual and
motion terms, and the `key_` gains follow the keyframe's q, so a static scene does not flicker as q changes.
"""

from mlvcd.model.dash.network import FEATURE_CHANNELS, FrameTensors, run_resblock
from mlvcd.model.ops import Ops, Tensor

STAGES = 3


def apply_post_filter[T: Tensor](ops: Ops[T], frame: FrameTensors[T]) -> T:
    """Return the output picture, as blocks."""
    conv, get_gain = ops.conv, ops.get_gain
    feature = ops.slice_channels(frame.reference, 0, FEATURE_CHANNELS)
    residual = ops.clip((feature - frame.prediction) * get_gain("gain"))
    state = conv("polish.coded", ops.abs(residual))
    state = state + conv("polish.moved", frame.motion) * get_gain("polish_moved")
    picture = ops.conv_transpose("unfold", feature)
    contrast = ops.conv_replicate("contrast", picture) * get_gain("key_contrast")
    hidden = (
        ops.clip(conv("polish.picture", contrast))
        + conv("polish.news", ops.conv_transpose("unfold", residual))
        + ops.conv_transpose("polish.state", ops.relu(state) * get_gain("key_state"))
    )
    for stage in range(STAGES):
        hidden = run_resblock(ops, hidden, f"polish.{stage}a", f"polish.{stage}b")
    return conv("fold", picture + conv("polish.out", hidden) * get_gain("key_step"))
