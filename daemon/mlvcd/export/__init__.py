"""Exports of footage: MP4 video, GPX tracks and signed originals."""
