"""The store on disk: segments, journals, the ledger, events and retention."""
