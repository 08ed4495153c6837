"""Bundles the static files into one HTML document that loads no other resource."""

import hashlib
from base64 import b64encode
from importlib.resources import files

SCRIPT_NAMES = ("common", "player", "timeline", "panels", "clip", "main")


def _format_hash_source(text: str) -> str:
    return f"'sha256-{b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def build_document() -> tuple[str, str]:
    """Returns the HTML and its Content-Security-Policy."""
    directory = files("mlvcd.web") / "static"
    style = (directory / "style.css").read_text("utf-8")
    script = "".join((directory / f"{name}.js").read_text("utf-8") for name in SCRIPT_NAMES)
    html = (directory / "index.html").read_text("utf-8")
    html = html.replace("<style>", f"<style>{style}").replace("</script>", f"{script}</script>")
    return html, (
        f"default-src 'none'; script-src {_format_hash_source(script)}; "
        f"style-src {_format_hash_source(style)}; connect-src 'self'; img-src data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
