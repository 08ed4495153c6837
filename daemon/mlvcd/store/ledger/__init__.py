"""The ledger: the store's signed log of segments, deletions, events and clock corrections."""
