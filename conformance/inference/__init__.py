"""Making a spec from a user's reference, and from patterns or an example of its arguments."""
