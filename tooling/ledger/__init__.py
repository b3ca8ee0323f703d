"""The sole writer of receipts and events."""
