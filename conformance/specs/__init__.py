"""The built-in specs, one folder for each family. Every module here is imported by itself."""
