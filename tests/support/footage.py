"""A store of encoded footage in simulated time. Each picture encodes its number, so tests can be exact.

| Segments | Camera | Pictures | Seconds from T0 | |
|---|---|---|---|---|
| 1-3 | front | 0-59 | 0-6 | GPS; pictures 25 and 26 dropped; event 1 locks segment 2; the clock is set late |
| 4 | front | 100-119 | 16-18 | the same boot |
| 5 | rear | 200-219 | 16-18 | |
| 6 | front | 300-319 | 100-102 | another boot: portrait, in full range and BT.709 |
| 7 | front | 400-403 | 102-104 | at 2 fps |
| 8 | front | 500-519 | | a third boot, whose clock is never set; not closed |
"""

from contextlib import closing
from fractions import Fraction

import av
import numpy as np

from mlvcd import Picture
from mlvcd.codec.blocks import BlockSplitter, create_blocks
from mlvcd.codec.container import Header
from mlvcd.codec.gop import Gop
from mlvcd.media.picture import VideoFormat
from mlvcd.store.events.locks import LockRequest
from mlvcd.store.layout import create_store
from mlvcd.store.retention.policy import RetentionPolicy
from mlvcd.store.segments.entries import GpsEntry
from mlvcd.store.segments.writer import CodedFrame, SegmentWriter, WriterStats
from mlvcd.store.store import Store
from mlvcd.units.size import Size
from support.common import create_cpu_encoder
from support.simulated import DEVICE_KEY, NoSyncDisk, SimulatedClock

T0 = 1_800_000_000  # 2027-01-15 08:00:00 UTC
LANDSCAPE = VideoFormat(Size(160, 96), Fraction(10))
PORTRAIT = VideoFormat(Size(80, 96), Fraction(10), full_range=True, bt709=True)
BIT_COUNT, GOP_LENGTH = 10, 8
RED = {LANDSCAPE: (81, 90, 240), PORTRAIT: (54, 99, 255)}


def create_numbered_picture(number, video):
    """The top third has the number's bits as stripes, and the rest is red."""
    (width, height), red = video.size, RED[LANDSCAPE if video.size == LANDSCAPE.size else PORTRAIT]
    picture = Picture.filled(video.size, 0)
    for plane, level in zip(picture, red, strict=True):
        plane[len(plane) // 3 :] = level
    picture.y[: height // 3] = np.repeat(
        [40 + 170 * (number >> bit & 1) for bit in range(BIT_COUNT)], width // BIT_COUNT
    )
    return picture


def read_picture_number(rgb):
    """Decode the stripes of a picture, which may be pillarboxed."""
    row = rgb[len(rgb) // 6, :, 1].astype(int)
    red_columns = np.flatnonzero(rgb[len(rgb) // 2, :, 0] > 128)
    columns = red_columns[0] + (np.arange(BIT_COUNT) + 0.5) * len(red_columns) / BIT_COUNT
    return sum(int(row[int(column)] > 128) << bit for bit, column in enumerate(columns))


def read_mp4(path):
    """Return each frame's time and RGB (using the file's colour tags), and each subtitle's time and text."""
    with av.open(str(path)) as container:
        frames = [
            (
                round(f.time, 3),
                f.to_ndarray(format="rgb24", src_colorspace="itu709" if f.colorspace == 1 else "itu601"),
            )
            for f in container.decode(video=0)
        ]
    with av.open(str(path)) as container:
        packets = container.demux(subtitles=0) if container.streams.subtitles else []
        return frames, [(float(p.pts * p.time_base), bytes(p)[2:].decode()) for p in packets if p.size > 2]


def record_numbered_frames(
    store,
    model,
    numbers,
    video=LANDSCAPE,
    camera="front",
    dropped=(),
    on_frame=lambda number, track: None,
    should_close=True,
):
    clock, gop, track = store.clock, Gop(GOP_LENGTH), WriterStats(camera)
    writer, encoder = (
        SegmentWriter(store, Header(video, model.id, 40, gop, 0), track),
        create_cpu_encoder(model, video.size, gop),
    )
    blocks, symbols = create_blocks(video.size), encoder.payload.create_symbols()
    start_uptime, drop_count = clock.now, 0
    for index, number in enumerate(numbers):
        clock.now, starts_segment = start_uptime + float(index / video.fps), index % 20 == 0
        if number in dropped:
            drop_count += 1
            encoder.skip_frames(1)
            continue
        if starts_segment:
            encoder.force_keyframe()
        BlockSplitter(video.size).split_picture(create_numbered_picture(number, video), blocks)
        analysis = encoder.analyze_frame(blocks, 40, symbols)
        on_frame(number, track)
        writer.write(
            CodedFrame(
                drop_count,
                starts_segment and video.fps,
                clock.now,
                analysis.q,
                analysis.flags,
                encoder.pack(analysis),
            )
        )
        writer.sync_if_due()
        store.catalog.run_maintenance()
        drop_count = 0
    clock.now = start_uptime + float(len(numbers) / video.fps)
    writer.close("stopped") if should_close else writer.abort_segment()


def record_trips(root, model):
    def open_store(utc):
        store = Store(
            root,
            ["front", "rear"],
            DEVICE_KEY,
            RetentionPolicy(before=0, after=0),
            SimulatedClock(utc),
            NoSyncDisk(),
        )
        store.save_decoder(model)
        return closing(store)

    def add_fixes_and_events(number, track):
        if number % 10 == 0:
            track.pending_entries.append(
                GpsEntry(
                    latitude=48 + number / 1e4, longitude=-11.5, speed=10 + number / 10, course=0, frame=0
                )
            )
        if number == 35:
            store.catalog.lock_window(
                LockRequest("button", "<img src=x onerror=alert(1)> & caf\u00e9", store.clock.now)
            )
        if number == 45:
            store.clock.offset, store.clock.has_ntp = T0 - 10, True

    create_store(root)
    with open_store(0) as store:
        record_numbered_frames(store, model, range(60), dropped=(25, 26), on_frame=add_fixes_and_events)
        for camera, first in ("front", 100), ("rear", 200):
            store.clock.now = 26
            record_numbered_frames(store, model, range(first, first + 20), camera=camera)
    with open_store(T0 + 100) as store:
        record_numbered_frames(store, model, range(300, 320), PORTRAIT)
        record_numbered_frames(store, model, range(400, 404), VideoFormat(LANDSCAPE.size, Fraction(2)))
    with open_store(0) as store:
        record_numbered_frames(store, model, range(500, 520), should_close=False)
    return root
