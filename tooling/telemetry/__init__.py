"""Every span and metric name. No label takes a value that a caller chose."""
