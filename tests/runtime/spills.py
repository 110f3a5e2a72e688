"""The kernels, or the ops, that may spill registers in a default configuration, and why.

Each has a limit, in bytes of spill stores as ptxas counts them, a little above the most that any
supported NVRTC gives for any architecture. Stores on a path that seldom runs count too.
"""

REASONS = {
    "One build serves blocks of up to 1,024 threads, which leaves 64 registers for each.": {
        "cross_entropy_rows": 512,
        "differentiate_and_total": 512,
        "differentiate_rows": 320,
        "normalise_rows": 640,
        "reduce_along": 64,
    },
    "A whole factorisation is one kernel, for up to 512 threads, which leaves 128 registers.": {
        "cholesky": 128,
        "eigh": 320,
        "exponential": 1280,
        "from_schur": 384,
        "lu": 448,
        "qr": 512,
        "schur": 384,
        "svd": 1536,
        "triangular": 128,
    },
    "A strip takes 64 of a thread's 128 registers, and the narrowest has most rows to track.": {
        "lu_relay": 352,
        "qr_relay": 192,
    },
    "Its launch bounds give up registers to keep several blocks resident, which hides latency.": {
        "convolve_bundles": 32,
        "fft_unrolled": 32,
        "product_by_mma": 128,
        "product_in_registers": 96,
        "scan_columns": 256,
        "scan_rows": 64,
        "sort_pass": 48,
        "sum_products": 48,
        "walk_tiles": 96,
    },
    "Registers are free, but ptxas itself trades a few words for one more resident block.": {
        "assemble": 96,
        "banded": 192,
        "factor": 16,
        "map_packed": 32,
        "map_tiled": 16,
        "multiply_in_teams": 16,
        "multiply_rows": 64,
        "pick_categories": 48,
        "sample": 128,
        "scatter_atomic": 16,
        "scatter_staged": 48,
        "sort_by_network": 16,
        "substitute": 32,
        "tridiagonal": 16,
    },
    "These ops save a few words around a call that runs for thousands of instructions.": {
        "special.betaincinv": 96,
        "special.gammaincinv": 128,
    },
    "`swept` holds 48 gathers in flight, which on sm_120 passes a thread's 255 registers.": {
        "gather_flat": 128,
    },
}
ALLOWED_BYTES = {name: most for group in REASONS.values() for name, most in group.items()}
