"""The built-in specs, one module for each family. Every module here is imported by itself."""
