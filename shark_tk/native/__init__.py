"""The native path: launches with neither IREE's VM nor, when they repeat, Python.

IREE compiles the launcher too, so nothing here needs a C compiler.

    language.py, translate.py   the subset of Python that the launcher is written in, and its MLIR
    abi.py                      what it uses of CPython, NumPy, IREE and the C library
    scheduler.py, repeat.py     the launcher: its threads, and its check of a repeat launch
    vendor.py                   the launcher's call into NVIDIA's or AMD's driver
    loader.py, linking.py       loading a compiled library, and linking the launcher
    launches.py                 the launcher's face to the rest of the package
"""
