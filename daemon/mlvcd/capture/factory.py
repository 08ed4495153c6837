"""Creates the frame source for a source name."""

from pathlib import Path

from mlvcd.capture.demo import DemoScene
from mlvcd.capture.source import CaptureOptions, FrameSource
from mlvcd.capture.video_file import VideoFile
from mlvcd.errors import CaptureError
from mlvcd.units.parsing import check_not_url

DEMO_SOURCE = "demo"


def open_source(name: str, options: CaptureOptions) -> FrameSource:
    if name == DEMO_SOURCE:
        return DemoScene(options)
    path = Path(check_not_url(name))
    if path.is_char_device():
        from mlvcd.capture.camera import Camera  # Linux only

        return Camera(path, options)
    if name.startswith("/dev/") and not path.exists():
        available = ", ".join(sorted(map(str, Path("/dev").glob("video*")))) or "none"
        raise CaptureError(f"there is no camera at {name} (available video devices: {available})")
    return VideoFile(path, options)
