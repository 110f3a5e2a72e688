"""Solutions for the judge: cheats, faults and their honest twins.

Each folder holds solutions of the problem of its name in `problems/`. A solution's docstring begins
with its verdict, and then with the kind of its worst finding in brackets.
"""
