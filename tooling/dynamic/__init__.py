"""Tools that agents write: `definitions` checks one before anyone is asked, and `versions` keeps their history."""
