"""The HTTP server and the web page that browses, plays, locks and exports the footage of a store."""
