"""Times the kernel library beside its peers. Run `make bench`."""

import os

# These could hold NumPy's products to one thread. OpenBLAS reads them as it loads.
for name in [x for x in os.environ if x.startswith("OPENBLAS_")]:
    del os.environ[name]
