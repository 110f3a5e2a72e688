"""Declarations, dispatch and the two back ends. Private: it knows no family of ops."""
