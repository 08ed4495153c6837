"""The two published variants, and the names and shapes of their checkpoints' tensors."""

from collections.abc import Iterator
from dataclasses import dataclass

from mlvcd.codec.references import QUALITY_ROWS

Shape = tuple[int, ...]

PIXEL_CHANNELS = 192  # an 8x8 block in 4:4:4
UNUSED_PREFIX = "feature_adaptor_i."  # its output for a keyframe is zero, so the graphs omit it


@dataclass(frozen=True)
class Variant:
    name: str
    feature: int  # channels; the reference also has this many memory channels
    hidden: int
    latent: int  # channels of both the latent and the hyper-latent
    spatial: int
    cell: int  # the downsampling factor from latent to hyper-latent
    repeat: int  # latent channels that share a scale
    extractor_blocks: tuple[int, int]

    @property
    def has_deep_prior(self) -> bool:
        return self.cell == 8


MLVC = Variant("mlvc", 128, 256, 128, 256, 8, 2, (2, 4))
MLVC_S = Variant("mlvc-s", 48, 192, 48, 128, 4, 4, (1, 1))
VARIANTS = (MLVC_S, MLVC)

Shapes = Iterator[tuple[str, Shape]]


def _list_conv(name: str, in_channels: int, out_channels: int, side: int = 1) -> Shapes:
    yield f"{name}.weight", (out_channels, in_channels, side, side)
    yield f"{name}.bias", (out_channels,)


def _list_block(name: str, in_channels: int, out_channels: int) -> Shapes:
    yield from ((f"{name}.alpha{n}", (1,)) for n in (1, 2))
    if in_channels != out_channels:
        yield from _list_conv(f"{name}.adaptor", in_channels, out_channels)
    yield from _list_conv(f"{name}.dc.0", out_channels, out_channels)
    yield from _list_conv(f"{name}.dc.2", 1, out_channels, 3)
    yield from _list_conv(f"{name}.dc.3", out_channels, out_channels)
    yield from _list_conv(f"{name}.ffn.0", out_channels, 4 * out_channels)
    yield from _list_conv(f"{name}.ffn.2", 2 * out_channels, out_channels)


def _list_blocks(name: str, count: int, in_channels: int, out_channels: int) -> Shapes:
    for index in range(count):
        yield from _list_block(f"{name}.{index}", out_channels if index else in_channels, out_channels)


def _list_hyper(variant: Variant) -> Shapes:
    y = variant.latent
    if not variant.has_deep_prior:
        for index in range(2):
            yield from _list_conv(f"hyper_encoder.conv.{index}", y, y, 2)
            yield from _list_conv(f"hyper_decoder.conv.{index}.conv.0", y, 4 * y)
        return
    yield from _list_block("hyper_encoder.conv.0", y, y)
    for index in range(3):
        yield from _list_conv(f"hyper_encoder.conv.{index + 1}.down", y, y, 2)
        yield from _list_block(f"hyper_encoder.conv.{index + 1}.conv", y, y)
        yield from _list_conv(f"hyper_decoder.conv.{index}.up.conv.0", y, 4 * y)
        yield from _list_block(f"hyper_decoder.conv.{index}.conv", y, y)
    yield from _list_block("hyper_decoder.conv.3", y, y)


def _list_tensors(variant: Variant) -> Shapes:
    f, m, y, s = variant.feature, variant.hidden, variant.latent, variant.spatial
    for name, channels in ("q_encoder", m), ("q_decoder", f), ("q_feature", m), ("q_recon", m):
        yield name, (QUALITY_ROWS, channels, 1, 1)
    for name in (f"f{n}.{part}" for n in (1, 2, 3, 4) for part in ("hb" if n == 4 else "hba")):
        yield f"bit_estimator_z.{name}", (QUALITY_ROWS, y, 1, 1)
    adaptor = _list_block(f"{UNUSED_PREFIX}conv", PIXEL_CHANNELS, 2 * f)
    yield from (key for key in adaptor if not key[0].endswith(".bias"))
    yield from _list_conv("feature_adaptor_p.conv", f, f)
    yield from _list_blocks("feature_extractor.conv1", variant.extractor_blocks[0], f, m)
    yield from _list_blocks("feature_extractor.conv2", variant.extractor_blocks[1], m, m)
    yield from _list_conv("encoder.conv1", PIXEL_CHANNELS, m)
    yield from _list_blocks("encoder.conv2", 2, 2 * m, m)
    yield from _list_block("encoder.conv3", m, m)
    yield from _list_conv("encoder.down", m, y, 3)
    yield from _list_hyper(variant)
    yield from _list_conv("temporal_prior_encoder.down", m, 2 * y, 2)
    yield from _list_block("temporal_prior_encoder.conv", 2 * y, 2 * y)
    yield from _list_blocks("y_prior_fusion.conv", 3, 3 * y, 3 * y)
    yield from _list_conv("y_prior_fusion.conv.3", 3 * y, 2 * y)
    yield from _list_blocks("y_spatial_prior.conv", 2, 3 * y, s)
    yield from _list_conv("y_spatial_prior.conv.2", s, y)
    yield from _list_conv("decoder.up.conv.0", y, 4 * m, 3)
    yield from _list_blocks("decoder.conv1", 3, 2 * m, m)
    yield from _list_conv("decoder.conv2", m, 3 * f)
    yield from _list_blocks("recon_generation_net.conv", 4, f, m)
    yield from _list_conv("recon_generation_net.head", m, PIXEL_CHANNELS)


def get_checkpoint_shapes(variant: Variant) -> dict[str, Shape]:
    return dict(_list_tensors(variant))
