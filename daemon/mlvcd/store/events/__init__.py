"""Events, and the locks that exempt their segments from retention."""
