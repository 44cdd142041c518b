"""A decorator that limits NumPy's BLAS library to one thread."""

import numpy  # noqa: F401  (ThreadpoolController detects only loaded libraries.)
from threadpoolctl import ThreadpoolController

# The matrices are small, so extra threads only busy-wait. Under CPU load they also block the caller
# for many frame periods.
limit_blas_threads = ThreadpoolController().wrap(limits=1, user_api="blas")
