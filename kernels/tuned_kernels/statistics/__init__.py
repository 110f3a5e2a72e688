"""Searching, counting and covariance: ops that stand on the other families."""

# `make generate` adds the imports of new operations, and writes `__all__`.
from tuned_kernels.statistics.covariance import corrcoef, cov
from tuned_kernels.statistics.histogram import histc
from tuned_kernels.statistics.search import searchsorted
from tuned_kernels.statistics.unique import unique

__all__ = ["corrcoef", "cov", "histc", "searchsorted", "unique"]
