"""The checker's machinery: drawing groups of cases, running each, and shrinking a failure."""
