"""Work out which values of a call need a source, and which values a text or a result can vouch for."""
