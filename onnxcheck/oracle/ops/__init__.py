"""The oracle's kernels, one module for each op family. The registry imports every module here."""
