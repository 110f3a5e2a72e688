"""A tuning run: which keys to tune, in what order, and the search for each key's winner."""
