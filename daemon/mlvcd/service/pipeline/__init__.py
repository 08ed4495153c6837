"""One camera's recording pipeline: four threads joined by queues.

    capture ─ blocks ─▶ inference ─ symbols ─▶ entropy ─ payloads ─▶ write
                            ▲───────────────── frame sizes ────────────┘

Buffers come from fixed pools. When the pool is empty or the write backlog is too large, the capture stage
skips the frame, which becomes a drop record. An encoded frame is never dropped.
"""
