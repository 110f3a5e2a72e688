"""Multifrontal LU and QR. The host analyses a pattern, and kernels do all the arithmetic.

Both factorisations follow the elimination tree of AᴴA. A front is a dense matrix of all the rows
that can have an entry in its pivot columns, whichever pivots were taken before. So partial pivoting
is unrestricted, and yet every size follows from the pattern (George and Ng's row merging).
"""
