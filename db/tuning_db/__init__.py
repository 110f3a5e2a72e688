"""The tuning database: one SQLite file of the launch configurations that won, per GPU.

Importing this package loads only what dispatch needs to read. `tuning_db.store` writes.
"""
